"""What every law needs. The library compiles this text, and the export translates it."""


cdef inline real within(real value, real low, real high) noexcept nogil:
    value = low if value < low else value
    return high if value > high else value


cdef inline real size_of(real value) noexcept nogil:
    return value if value > -value else -value

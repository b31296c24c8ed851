LEVELS: dict[str, int]
width: int
level: str

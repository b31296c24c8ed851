/* The vector primitives. The second half of this file is written once, and the first half
 * includes it again for each vector width.
 *
 * A block holds LANES samples, one row of LANES doubles for each quantity. Sparse matrices are
 * in compressed rows: row r has the entries start[r] <= k < start[r + 1]. */
#ifndef SIMD_TYPES
#define SIMD_TYPES
#include <math.h>
#include <stddef.h>
#define LANES 32

typedef struct {
    int first, size, outputs;
    int *left, *right, *start, *index;
} Plan;

typedef struct {
    int first, columns, stride, span;
    double cap, *upper, *diagonal, *samples, *gains, *alpha, *work;
} Factors;

typedef struct {
    int size, stride;
    double *lower, *weights, *work;
} Triangle;

typedef struct {
    void (*one)(const Plan *, double *, const double *, double *);
    void (*products)(const Plan *, double *);
    void (*combine)(const Plan *, const double *, const double *, double *, ptrdiff_t);
    void (*dots)(const Plan *, const double *, const double *, const double *, double *);
    void (*transpose)(const double *, ptrdiff_t, double *, ptrdiff_t);
    void (*gram)(const double *, int, ptrdiff_t, ptrdiff_t, double *);
    void (*bierman)(const Factors *, int, double);
    void (*downdate)(const Triangle *, const double *, int);
    double (*inner)(const double *, const double *, ptrdiff_t);
    void (*add)(double *, const double *, double, ptrdiff_t);
} Primitives;
#endif

#if defined(SIMD_DEFINE) && !defined(WIDTH)

#define PASTE(name, width) name##_##width
#define EXPAND(name, width) PASTE(name, width)
#define NAME(name) EXPAND(name, WIDTH)
/* The entries of two vectors in turn, from entry k of each on. */
#define PLACES_2(k) k, WIDTH + k
#define PLACES_4(k) PLACES_2(k), PLACES_2(k + 1)
#define PLACES_8(k) PLACES_4(k), PLACES_4(k + 2)
#ifdef __clang__
#define ZIP(a, b, k) __builtin_shufflevector(a, b, NAME(PLACES)(k))
#else
#define ZIP(a, b, k) __builtin_shuffle(a, b, (NAME(places)){NAME(PLACES)(k)})
#endif

#define TARGET
#define WIDTH 1
#include "simd.h"
#if defined(__GNUC__)
#define TARGET
#define WIDTH 2
#include "simd.h"
#endif
#if defined(RLSPI_SANITIZE)
/* With no target the compiler splits wide vectors into narrow ones, which touch the same memory
 * and run on any processor. */
#define NEEDS(features)
#define HAS(feature) 1
#elif defined(__GNUC__) && defined(__x86_64__)
#define NEEDS(features) __attribute__((target(features)))
#define HAS(feature) __builtin_cpu_supports(feature)
#endif
#ifdef NEEDS
#define TARGET NEEDS("avx2,fma")
#define WIDTH 4
#include "simd.h"
#define TARGET NEEDS("avx512f,avx2,fma")
#define WIDTH 8
#include "simd.h"
#endif

/* Point `to` at the widest primitives that run here, up to `most` doubles. Return that width. */
#define USE(w)                                                                        \
    return to->one = one_##w, to->products = products_##w, to->combine = combine_##w, \
           to->dots = dots_##w, to->transpose = transpose_##w, to->gram = gram_##w,   \
           to->bierman = bierman_##w, to->downdate = downdate_##w,                    \
           to->inner = inner_##w, to->add = add_##w, w
static int choose_primitives(Primitives *to, int most) {
#ifdef NEEDS
    if (most >= 8 && HAS("avx512f")) USE(8);
    if (most >= 4 && HAS("avx2") && HAS("fma")) USE(4);
#endif
#ifdef __GNUC__
    if (most >= 2) USE(2);
#endif
    USE(1);
}

#elif defined(WIDTH)

#define V NAME(vector)
#if WIDTH == 1
typedef double V;
#define INLINE static inline
#else
typedef double V __attribute__((vector_size(8 * WIDTH), aligned(8), may_alias));
typedef long long NAME(places) __attribute__((vector_size(8 * WIDTH)));
#define INLINE static inline __attribute__((always_inline)) TARGET
#endif
#define ROW (LANES / WIDTH)

#if WIDTH == 1
INLINE double NAME(total)(V v) { return v; }
#else
INLINE vector_2 NAME(fold)(V v) {
    union { V whole; vector_2 part[WIDTH / 2]; } split = {v};
    vector_2 sum = split.part[0];
    for (int i = 1; i < WIDTH / 2; i++) sum += split.part[i];
    return sum;
}
INLINE double NAME(total)(V v) { return NAME(fold)(v)[0] + NAME(fold)(v)[1]; }
#endif

INLINE V NAME(dot)(const V *a, const double *table, ptrdiff_t index) {
    const V *row = (const V *)table + index * ROW;
    V sum = a[0] * row[0];
    for (int v = 1; v < ROW; v++) sum += a[v] * row[v];
    return sum;
}

/* The dot product of two arrays, of any size. */
TARGET static double NAME(inner)(const double *a, const double *b, ptrdiff_t size) {
    V sum[4] = {0};
    ptrdiff_t t = 0;
    for (; t + 4 * WIDTH <= size; t += 4 * WIDTH)
        for (int v = 0; v < 4; v++) sum[v] += ((const V *)(a + t))[v] * ((const V *)(b + t))[v];
    double total = NAME(total)(sum[0] + sum[1] + sum[2] + sum[3]);
    for (; t < size; t++) total += a[t] * b[t];
    return total;
}

/* to += weight x */
TARGET static void NAME(add)(double *to, const double *x, double weight, ptrdiff_t size) {
    ptrdiff_t t = 0;
    for (; t + WIDTH <= size; t += WIDTH) *(V *)(to + t) += weight * *(const V *)(x + t);
    for (; t < size; t++) to[t] += weight * x[t];
}

/* `products` and then `combine`, for a single sample. */
TARGET static void NAME(one)(const Plan *p, double *table, const double *weight, double *out) {
    for (ptrdiff_t i = p->first; i < p->size; i++) table[i] = table[p->left[i]] * table[p->right[i]];
    for (ptrdiff_t r = 0; r < p->outputs; r++) {
        double sum = 0;
        for (ptrdiff_t k = p->start[r]; k < p->start[r + 1]; k++) sum += weight[k] * table[p->index[k]];
        out[r] = sum;
    }
}

/* Fill a block of monomials: each row is the product of two earlier ones. */
TARGET static void NAME(products)(const Plan *p, double *table) {
    V *rows = (V *)table;
    const int *left = p->left, *right = p->right;
    for (ptrdiff_t i = p->first, size = p->size; i < size; i++) {
        const V *a = rows + (ptrdiff_t)left[i] * ROW, *b = rows + (ptrdiff_t)right[i] * ROW;
        for (int v = 0; v < ROW; v++) rows[i * ROW + v] = a[v] * b[v];
    }
}

/* out[r] = sum over k of weight[k] * table[index[k]]; rows of `out` are `stride` apart. */
TARGET static void NAME(combine)(const Plan *p, const double *table, const double *weight,
                                 double *out, ptrdiff_t stride) {
    const V *rows = (const V *)table;
    const int *index = p->index;
    for (ptrdiff_t r = 0; r < p->outputs; r++) {
        V sum[ROW] = {0}, odd[ROW] = {0};
        ptrdiff_t k = p->start[r], end = p->start[r + 1];
        /* With few sums, each would wait for the one before. */
        for (; ROW < 8 && k + 2 <= end; k += 2) {
            const V *a = rows + (ptrdiff_t)index[k] * ROW, *b = rows + (ptrdiff_t)index[k + 1] * ROW;
            for (int v = 0; v < ROW; v++) odd[v] += weight[k] * a[v], sum[v] += weight[k + 1] * b[v];
        }
        for (; k < end; k++)
            for (int v = 0; v < ROW; v++) sum[v] += weight[k] * rows[(ptrdiff_t)index[k] * ROW + v];
        for (int v = 0; ROW < 8 && v < ROW; v++) sum[v] += odd[v];
        for (int v = 0; v < ROW; v++) ((V *)(out + r * stride))[v] = sum[v];
    }
}

/* out[k] += sum over lanes of scale * left[r] * table[index[k]]: the transpose of `combine`. */
TARGET static void NAME(dots)(const Plan *p, const double *table, const double *left,
                              const double *scale, double *out) {
    for (ptrdiff_t r = 0; r < p->outputs; r++) {
        V a[ROW];
        for (int v = 0; v < ROW; v++) a[v] = ((const V *)left)[r * ROW + v] * ((const V *)scale)[v];
        const int *index = p->index;
        ptrdiff_t k = p->start[r], end = p->start[r + 1];
#if WIDTH > 1
        /* Two at a time share most of the work of summing across a vector. */
        for (; k + 2 <= end; k += 2) {
            vector_2 one = NAME(fold)(NAME(dot)(a, table, index[k]));
            vector_2 two = NAME(fold)(NAME(dot)(a, table, index[k + 1]));
            *(vector_2 *)(out + k) += (vector_2){one[0], two[0]} + (vector_2){one[1], two[1]};
        }
#endif
        for (; k < end; k++) out[k] += NAME(total)(NAME(dot)(a, table, index[k]));
    }
}

/* Write the first `size` rows of a block as LANES rows of `out`, which are `stride` apart. */
TARGET static void NAME(transpose)(const double *block, ptrdiff_t size, double *out,
                                   ptrdiff_t stride) {
    for (ptrdiff_t lane = 0; lane < LANES; lane += WIDTH, out += WIDTH * stride) {
        for (ptrdiff_t i = 0; size < WIDTH && i < size; i++)
            for (int k = 0; k < WIDTH; k++) out[k * stride + i] = block[i * LANES + lane + k];
        for (ptrdiff_t from = 0; size >= WIDTH && from < size; from += WIDTH) {
            ptrdiff_t i = from < size - WIDTH ? from : size - WIDTH;
            V v[WIDTH];
            for (int k = 0; k < WIDTH; k++) v[k] = *(const V *)(block + (i + k) * LANES + lane);
#if WIDTH > 1
            for (int round = 0; 1 << round < WIDTH; round++) {
                V next[WIDTH];
                for (int k = 0; k < WIDTH / 2; k++) {
                    next[2 * k] = ZIP(v[k], v[k + WIDTH / 2], 0);
                    next[2 * k + 1] = ZIP(v[k], v[k + WIDTH / 2], WIDTH / 2);
                }
                for (int k = 0; k < WIDTH; k++) v[k] = next[k];
            }
#endif
            for (int k = 0; k < WIDTH; k++) *(V *)(out + k * stride + i) = v[k];
        }
    }
}

/* The part of `gram` that fits the registers: 4 rows from i, and that many vectors from j. */
INLINE void NAME(tile)(const double *row, int count, ptrdiff_t stride, double *sums, ptrdiff_t i,
                       ptrdiff_t j, int vectors) {
    V sum[4][3] = {0};
    for (; count--; row += stride)
        for (int c = 0; c < 4; c++)
            for (int v = 0; v < vectors; v++) sum[c][v] += row[i + c] * ((const V *)(row + j))[v];
    for (int c = 0; c < 4; c++)
        for (int v = 0; v < vectors; v++) ((V *)(sums + (i + c) * stride + j))[v] += sum[c][v];
}

/* sums += rows' rows, at least on and below the diagonal. Both are padded to `stride` square or
 * wide, a multiple of 8. */
TARGET static void NAME(gram)(const double *rows, int count, ptrdiff_t size, ptrdiff_t stride,
                              double *sums) {
    for (ptrdiff_t j = 0; j < size; j += 3 * WIDTH)
        for (ptrdiff_t i = j / 4 * 4; i < size; i += 4) {
            if (i + 4 - j > 2 * WIDTH) NAME(tile)(rows, count, stride, sums, i, j, 3);
            else if (i + 4 - j > WIDTH) NAME(tile)(rows, count, stride, sums, i, j, 2);
            else NAME(tile)(rows, count, stride, sums, i, j, 1);
        }
}

/* One pass over `count` columns of U from column j: apply the present sample's update, and
 * form f = U's and the running sums alpha for the sample `next`. */
INLINE void NAME(panel)(const Factors *p, ptrdiff_t j, int count, V *gain, const V *next, int update,
                        int project, double *alpha) {
    V *u = (V *)(p->upper + (ptrdiff_t)j * p->stride), sum[4] = {0};
    double *f = p->work, *v = f + p->stride, *step = v + p->stride, *alphas = step + p->stride;
    double vs[4], steps[4];
    ptrdiff_t stride = p->stride / WIDTH;
    for (int c = 0; c < count; c++) vs[c] = v[j + c], steps[c] = step[j + c];
    for (ptrdiff_t i = 0; i * WIDTH < j + count; i++) {
        V k = update ? gain[i] : (V){0}, s = project ? next[i] : (V){0};
        for (int c = 0; c < count; c++) {
            V old = u[c * stride + i], now = old;
            if (update) u[c * stride + i] = now = old - steps[c] * k, k += vs[c] * old;
            if (project) sum[c] += now * s;
        }
        if (update) gain[i] = k;
    }
    double before = project ? *alpha : 0, gained = 0;
    for (int c = 0; project && c < count; c++) {
        double dot = f[j + c] = NAME(total)(sum[c]);
        gained += p->diagonal[j + c] * dot * dot;
        alphas[j + c + 1] = *alpha = before + gained;
    }
}

INLINE void NAME(panels)(const Factors *factors, ptrdiff_t from, ptrdiff_t to, double *gain,
                         const double *next, int update, int project, double alpha) {
    const Factors p = *factors;
    p.work[3 * p.stride + from] = alpha;
    for (; from + 4 <= to; from += 4)
        NAME(panel)(&p, from, 4, (V *)gain, (const V *)next, update, project, &alpha);
    if (from < to) NAME(panel)(&p, from, 2, (V *)gain, (const V *)next, update, project, &alpha);
}

/* Bierman's rank-one update of U D U' by each of `count` samples, in order; see rls.pyx.
 * Columns from `first` on go `span` at a time, both multiples of 8, through all the samples, so
 * that they stay in the cache. `diagonal` and each row of `stride` doubles are padded to whole
 * vectors of 8. `work` is four such rows and one more double, and starts out positive. */
TARGET static void NAME(bierman)(const Factors *p, int count, double forgetting) {
    const ptrdiff_t stride = p->stride;
    const double growth = 1 / forgetting, cap = p->cap;
    double *f = p->work, *v = f + stride, *step = v + stride, *alphas = step + stride;
    double *d = p->diagonal;
    for (ptrdiff_t t = 0; t < count; t++) p->alpha[t] = forgetting;
    for (ptrdiff_t from = p->first; from < p->columns; from += p->span) {
        int to = from + p->span < p->columns ? from + p->span : p->columns;
        NAME(panels)(p, from, to, 0, p->samples, 0, 1, p->alpha[0]);
        for (ptrdiff_t t = 0; t < count; t++) {
            double *gain = p->gains + (p->span < p->columns ? t * stride : 0);
            p->alpha[t] = alphas[to];
            for (ptrdiff_t j = from; j < to; j += WIDTH) {
                V *dj = (V *)(d + j), fj = *(V *)(f + j), before = *(V *)(alphas + j);
                V vj = *(V *)(v + j) = *dj * fj;
                *(V *)(step + j) = fj / before;
                *dj *= growth * before / (before + vj * fj);
                *(V *)(gain + j) = (V){0};
            }
            for (ptrdiff_t j = from; growth > 1 && j < to; j++) d[j] = d[j] < cap ? d[j] : cap;
            if (t + 1 < count)
                NAME(panels)(p, from, to, gain, p->samples + (t + 1) * stride, 1, 1, p->alpha[t + 1]);
            else
                NAME(panels)(p, from, to, gain, 0, 1, 0, 0);
        }
    }
}

/* One pass over `count` rows of P from row j: take away h h', and form P s for the next sample.
 * Left of the diagonal vector, each entry also stands for its mirror image. */
INLINE void NAME(band)(const Triangle *p, ptrdiff_t j, int count, const double *s, int update,
                       int project) {
    const ptrdiff_t stride = p->stride / WIDTH, last = j / WIDTH;
    const double *h = p->work;
    double *across = p->work + 2 * p->stride, hs[4], ss[4];
    V *rows = (V *)p->lower + j * stride, *down = (V *)p->work + stride, sum[4] = {0}, column = {0};
    for (int c = 0; c < count; c++) hs[c] = h[j + c], ss[c] = project ? s[j + c] : 0;
    for (ptrdiff_t i = 0; i < last; i++) {
        V hi = ((const V *)h)[i], si = project ? ((const V *)s)[i] : (V){0}, mirror = down[i];
        for (int c = 0; c < count; c++) {
            V now = rows[c * stride + i];
            if (update) rows[c * stride + i] = now -= hs[c] * hi;
            if (project) sum[c] += now * si, mirror += now * ss[c];
        }
        if (project) down[i] = mirror;
    }
    for (int c = 0; c < count; c++) {
        V now = rows[c * stride + last];
        if (update) rows[c * stride + last] = now -= hs[c] * ((const V *)h)[last];
        column += now * ss[c];
    }
    if (!project) return;
    if (j % WIDTH) column += down[last];
    down[last] = column;
#if WIDTH > 1
    if (count > 1) {
        for (int c = 0; c < count; c += 2) {
            vector_2 one = NAME(fold)(sum[c]), two = NAME(fold)(sum[c + 1]);
            *(vector_2 *)(across + j + c) = (vector_2){one[0], two[0]} + (vector_2){one[1], two[1]};
        }
        return;
    }
#endif
    across[j] = NAME(total)(sum[0]);
}

INLINE void NAME(bands)(const Triangle *p, const double *s, int update, int project) {
    const int most = WIDTH < 4 ? WIDTH : 4;
    ptrdiff_t j = 0;
    for (; j + most <= p->size; j += most) NAME(band)(p, j, most, s, update, project);
    for (; j < p->size; j++) NAME(band)(p, j, 1, s, update, project);
}

/* Equation 7 on P itself, for each of `count` samples in order; see rls.pyx. A sample is s and
 * then -z. Every row is `stride` doubles, a multiple of 8 above `size`, and `work` is three rows.
 * Row j of P is kept up to the end of the vector that holds its diagonal. */
TARGET static void NAME(downdate)(const Triangle *triangle, const double *samples, int count) {
    const Triangle p = *triangle;
    const ptrdiff_t stride = p.stride / WIDTH, used = (p.size + WIDTH - 1) / WIDTH;
    V *h = (V *)p.work, *down = h + stride, *across = down + stride, *theta = (V *)p.weights;
    if (count) NAME(bands)(&p, samples, 0, 1);
    for (; count--; samples += p.stride) {
        V spread = {0}, guess = {0};
        for (ptrdiff_t i = 0; i < used; i++) {
            h[i] = down[i] + across[i];
            spread += h[i] * ((const V *)samples)[i], guess += theta[i] * ((const V *)samples)[i];
        }
        /* Sharing the denominator between both factors keeps P symmetric to the bit. */
        double root = 1 / sqrt(1 + NAME(total)(spread));
        double step = -(samples[p.size] + NAME(total)(guess)) * root;
        for (ptrdiff_t i = 0; i < used; i++) h[i] *= root, theta[i] += step * h[i];
        if (count) NAME(bands)(&p, samples + p.stride, 1, 1);
        else NAME(bands)(&p, 0, 1, 0);
    }
}

#undef V
#undef ROW
#undef INLINE
#undef TARGET
#undef WIDTH
#endif

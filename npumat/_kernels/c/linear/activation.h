/* The functions of activation.py, on vectors. Each keeps its relative accuracy in the tails. */

INLINE vf polynomial(vf x, const float coefficients[], int count) {
    vf y = splat(coefficients[0]);
    UNROLLED for (int i = 1; i < count; i++) y = multiply_add(y, x, splat(coefficients[i]));
    return y;
}

/* e^x for x <= 0, or 0 if that is subnormal or x is NaN. With x = n ln 2 + r, it is 2^n e^r. */
INLINE vf exp_negative(vf x) {
    static const float fit[] = {0.00138294185f, 0.00837478414f, 0.0416683592f, 0.166664213f,
                                0.499999911f,   1,              1};
    vf shifted = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
    vf r = multiply_add(n, splat(-0.693359375f), x); /* the first bits of ln 2: this is exact */
    r = multiply_add(n, splat(2.12194440e-4f), r);
    return (vf)(((vu)polynomial(r, fit, 7) + ((vu)shifted << 23)) & (vu)(x > -86.5f));
}

INLINE vf sigmoid(vf x) {
    vf e = exp_negative(-(vf)magnitude_bits(x));
    return (vf)pick(x < 0, (vu)e, (vu)splat(1)) / (1 + e);
}

/* The normal distribution's tail is t P(t) exp(-x^2 / 2), within 2.4e-7 of itself. */
INLINE vf normal_cdf(vf x) {
    static const float fit[] = {0.0357350359f, -0.137460895f, 0.143131421f, -0.00697697169f,
                                0.106633419f,  0.109324526f,  0.124954181f, 0.124659402f};
    vf t = 1 / multiply_add((vf)magnitude_bits(x), splat(0.3125f), splat(1));
    vf tail = t * polynomial(t, fit, 8) * exp_negative(x * x * -0.5f);
    return (vf)pick(x < 0, (vu)tail, (vu)(1 - tail));
}

INLINE vf activate(int activation, vf x) {
    if (activation == RELU) return (vf)((vi)x & ~(x < 0));
    if (activation == GELU) return x * normal_cdf(x);
    if (activation == SILU) return x * sigmoid(x);
    return x * sigmoid(x * multiply_add(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

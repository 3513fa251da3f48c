"""JAX's names for the elementwise primitives, by which interpreters of programs know them."""

from mini_jax import _ops as ops
from mini_jax._ops.arithmetic import integer_pow_p, round_p
from mini_jax._ops.comparison import select_n_p
from mini_jax._ops.conversion import bitcast_convert_type_p, convert_element_type_p, copy_p, stop_gradient_p

__all__ = [
    "abs_p", "acos_p", "acosh_p", "add_p", "and_p", "asin_p", "asinh_p", "atan2_p", "atan_p", "atanh_p",
    "bitcast_convert_type_p", "cbrt_p", "ceil_p", "clamp_p", "clz_p", "complex_p", "conj_p", "convert_element_type_p",
    "copy_p", "cos_p", "cosh_p", "div_p", "eq_p", "exp2_p", "exp_p", "expm1_p", "floor_p", "ge_p", "gt_p", "imag_p",
    "integer_pow_p", "is_finite_p", "le_p", "log1p_p", "log2_p", "log_p", "logistic_p", "lt_p", "max_p", "min_p",
    "mul_p", "mulhi_p", "ne_p", "neg_p", "nextafter_p", "not_p", "or_p", "population_count_p", "pow_p", "real_p",
    "rem_p", "round_p", "rsqrt_p", "select_n_p", "shift_left_p", "shift_right_arithmetic_p", "shift_right_logical_p",
    "sign_p", "sin_p", "sinh_p", "sqrt_p", "square_p", "stop_gradient_p", "sub_p", "tan_p", "tanh_p", "xor_p",
]  # fmt: skip

abs_p = ops.abs
acos_p = ops.acos
acosh_p = ops.acosh
add_p = ops.add
and_p = ops.and_
asin_p = ops.asin
asinh_p = ops.asinh
atan_p = ops.atan
atan2_p = ops.atan2
atanh_p = ops.atanh
cbrt_p = ops.cbrt
ceil_p = ops.ceil
clamp_p = ops.clamp
clz_p = ops.clz
complex_p = ops.complex
conj_p = ops.conj
cos_p = ops.cos
cosh_p = ops.cosh
div_p = ops.div
eq_p = ops.eq
exp_p = ops.exp
exp2_p = ops.exp2
expm1_p = ops.expm1
floor_p = ops.floor
ge_p = ops.ge
gt_p = ops.gt
imag_p = ops.imag
is_finite_p = ops.is_finite
le_p = ops.le
log_p = ops.log
log1p_p = ops.log1p
log2_p = ops.log2
logistic_p = ops.logistic
lt_p = ops.lt
max_p = ops.max
min_p = ops.min
mul_p = ops.mul
mulhi_p = ops.mulhi
ne_p = ops.ne
neg_p = ops.neg
nextafter_p = ops.nextafter
not_p = ops.not_
or_p = ops.or_
population_count_p = ops.population_count
pow_p = ops.pow
real_p = ops.real
rem_p = ops.rem
rsqrt_p = ops.rsqrt
shift_left_p = ops.shift_left
shift_right_arithmetic_p = ops.shift_right_arithmetic
shift_right_logical_p = ops.shift_right_logical
sign_p = ops.sign
sin_p = ops.sin
sinh_p = ops.sinh
sqrt_p = ops.sqrt
square_p = ops.square
sub_p = ops.sub
tan_p = ops.tan
tanh_p = ops.tanh
xor_p = ops.xor

"""The values of `rknn_matmul_type`, named by the types of A, B and C."""

F16_F16_F32 = 1
I8_I8_I32 = 2
I8_I8_I8 = 3
F16_F16_F16 = 4
F16_I8_F32 = 5
F16_I8_F16 = 6
F16_I4_F32 = 7
F16_I4_F16 = 8
I8_I8_F32 = 9
I4_I4_I16 = 10
I8_I4_I32 = 11
F16_I4_BF16 = 12
I8_I4_F16 = 15

// The products with weights. With `GATE_FORMAT` and `MAIN_FORMAT` they take only those, and need far fewer registers.

#include "platform.h"
#include "../formats.h"
#include "../inputs.h"
#include "../matvec.h"
#include "tiles.h"

KERNEL(matvec_of_one_token, Matmul, (matvec<1, true>), 2)
KERNEL(matvec_of_few_tokens, Matmul, (matvec<FEW_TOKENS, true>), 2)
KERNEL(half_tiles, Matmul, multiply_tile<half>, 2)
KERNEL(float_tiles, Matmul, multiply_tile<float>, 1)

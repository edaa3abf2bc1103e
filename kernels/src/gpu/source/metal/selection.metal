// The selection of the best keys and logits.

#include "platform.h"
#include "../select.h"

// The delta rule and the residual streams of hybrid models.

#include "platform.h"
#include "../delta.h"
#include "../streams.h"

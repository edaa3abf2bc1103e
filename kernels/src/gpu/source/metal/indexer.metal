// Sparse attention's indexer.

#include "platform.h"
#include "../formats.h"
#include "../scores.h"
#include "../indexer.h"

// Attention over any cache, and the merge of its splits.

#include "platform.h"
#include "../formats.h"
#include "../scores.h"
#include "../attention.h"
#include "../merge.h"

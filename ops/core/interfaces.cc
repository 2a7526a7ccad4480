#include "ops/core/interfaces.h"

#include "ops/core/interfaces.cc.inc"

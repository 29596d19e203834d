// The one translation unit of the GPU kernels.
#include "primitives.h"

// After primitives.h, which says how to compile the headers that the CPU kernels share.
#include "attention.h"
#include "delta_rule.h"
#include "diagnostics.h"
#include "exchange.h"
#include "experts.h"
#include "matmul_bytes.h"
#include "matmul_narrow.h"
#include "matmul_wide.h"
#include "probe.h"
#include "rows.h"
#include "sampling.h"
#include "sketch.h"

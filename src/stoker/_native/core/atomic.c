/* The one atomic step that the training process and a worker need, and Python lacks. */
#include "core.h"

EXPORT int stoker_clear_if_equal(int64_t *cell, int64_t value) {
    return __atomic_compare_exchange_n(cell, &value, 0, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

/* Whether some of Python's dictionaries and functions still hold the objects that they did. */
#include "core.h"

int stoker_is_unchanged(Snapshot *snapshot) {
    void **at = snapshot->objects;
    for (ptrdiff_t n = snapshot->functions; n > 0; n--, at += 2)
        if (snapshot->code_of(at[0]) != at[1]) return 0;
    void **versions = at;
    int is_stale = !snapshot->versions;
    for (ptrdiff_t n = snapshot->versions; n > 0; n--, at += 2) is_stale |= *(void **)at[0] != at[1];
    if (!is_stale) return 1;
    for (ptrdiff_t n = snapshot->entries; n > 0; n--, at += 3)
        if (snapshot->item_of(at[0], at[1]) != at[2]) return 0;
    for (ptrdiff_t n = snapshot->versions; n > 0; n--, versions += 2)
        versions[1] = *(void **)versions[0];
    return 1;
}

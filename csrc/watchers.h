// Has CPython report changes to globals, classes and functions, so that no call has to look for them.
#pragma once

#include <cstdint>

#include "cpython.h"

namespace neuraltypes {

// Moves on whenever something that is watched changes. That ends every watch, so whoever finds a new epoch
// watches its subjects again, and then tests them.
inline uint64_t epoch = 1;

// Watches a class, or one entry of a dict, or with `name` None all of its entries. The code and the defaults
// of all functions are watched in any case. Returns false if CPython cannot report on the subject.
bool watch(py::handle subject, py::handle name);

}  // namespace neuraltypes

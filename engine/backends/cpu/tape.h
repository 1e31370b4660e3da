// A call on a tape is a row of 8-byte words: the address of the kernel's `_from_tape`, and its arguments.
#pragma once
#include <tuple>

#include "vector.h"

using Word = int64_t;

// Moves `words` past the arguments.
template <class... A>
Status call_from_tape(Status (*kernel)(A...), const Word*& words) {
  static_assert(((sizeof(A) == sizeof(Word)) && ...));
  return std::apply(kernel, std::tuple<A...>{read<A>(words++)...});  // braces are evaluated in order
}

#define REPLAYABLE(kernel) \
  extern "C" Status kernel##_from_tape(const Word*& words) { return call_from_tape(kernel, words); }

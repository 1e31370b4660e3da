#include "tape.h"

extern "C" int replay(const Word* words, int count) {
  for (const Word* end = words + count; words < end;) {
    const auto call = read<Status (*)(const Word*&)>(words++);
    if (const Status failure = call(words)) return failure;
  }
  return DONE;
}

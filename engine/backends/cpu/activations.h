// The functions of a feed-forward layer, numbered as in activations.py.
#pragma once
#include "vector.h"

enum Activation { NONE, RELU, GELU, GELU_TANH, SILU, GATED = 8, GATED_SILU = GATED | SILU };

INLINE bool is_gated(long activation) { return activation & GATED; }

INLINE Floats relu(Floats x) { return x < 0 ? Floats{} : x; }

// x times the normal distribution's integral up to x, by Abramowitz and Stegun's 7.1.26 (error under 2e-7).
INLINE Floats gelu(Floats x) {
  const Floats z = larger(x, -x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
  const Floats high_terms = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
  const Floats series = 0.254829592f + t * (-0.284496736f + t * high_terms);
  const Floats tail = 0.5f * t * series * exponential(-z * z);
  return x * (x > 0 ? 1 - tail : tail);
}

// Half of 1 + tanh(u) is the sigmoid of 2u.
INLINE Floats gelu_tanh(Floats x) {
  const Floats twice_u = x * (1.59576912f + 0.07135481627f * x * x);
  const Floats decay = exponential(x > 0 ? -twice_u : twice_u);
  return (x > 0 ? x : x * decay) / (1 + decay);
}

// Without the gate, if the activation has one.
static __attribute__((noinline)) Floats activated(Floats x, long activation) {
  switch (activation & ~GATED) {
    case RELU: return relu(x);
    case GELU: return gelu(x);
    case GELU_TANH: return gelu_tanh(x);
    case SILU: return silu(x);
    default: return x;
  }
}

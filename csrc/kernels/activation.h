// Activation functions.
#pragma once

#include "kernels.h"

namespace octavo::OCTAVO_ISA {

// x times the normal distribution function, whose tail is by Abramowitz and Stegun's 26.2.17.
OCTAVO_INLINE F32 gelu(F32 x) {
  const F32 t = 1 / mul_add(abs(x), splat(0.2316419f), splat(1.f));
  F32 p = splat(0.530702714f);
  for (const float next : {-0.726576014f, 0.710706871f, -0.142248368f, 0.127414796f}) p = mul_add(p, t, splat(next));
  const F32 tail = p * t * exp2(x * x * (-kLog2E / 2));
  return x * (x < 0 ? tail : 1 - tail);
}

OCTAVO_INLINE F32 activate(Activation activation, F32 x) {
  if (activation == Activation::silu) return times_sigmoid(x, x);
  if (activation == Activation::gelu_tanh)
    return times_sigmoid(x, x * mul_add(x * x, splat(0.0713548163f), splat(1.59576912f)));
  if (activation == Activation::sigmoid) return x == x ? times_sigmoid(splat(1.f), x) : x;
  if (activation == Activation::relu2) return max(F32{}, x) * x;
  return activation == Activation::gelu ? gelu(x) : soft_cap(x, 1);
}

inline void clamp_row(float* out, const float* x, int width, float low, float high, Activation activation) {
  for (int i = 0; i < width; i += kLanes) {
    const F32 y = min(splat(high), max(splat(low), load(x + i)));  // in this order, NaN stays NaN
    store(out + i, activation == Activation::none ? y : activate(activation, y));
  }
}

OCTAVO_INLINE F32 activate_gated(Activation activation, F32 gate, F32 up) {
  if (activation != Activation::swiglu_oai) return activate(activation, gate) * up;
  const F32 limit = splat(7.f);  // comes first, so that NaN stays NaN
  gate = min(limit, gate);
  return times_sigmoid(gate, gate * 1.702f) * (max(-limit, min(limit, up)) + 1);
}

}  // namespace octavo::OCTAVO_ISA

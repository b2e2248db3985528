// An activation function, with or without a gate.
#pragma once

#include <cfloat>
#include <cmath>

#include "base/common.h"

namespace spillway {

SPILLWAY_SHARED float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + __expf(-x));
#else
  return 1 / (1 + expf(-x));
#endif
}

// GELU in its tanh form is x times the sigmoid of this.
SPILLWAY_SHARED float gelu_logit(float x) { return 1.5957691216f * (x + 0.044715f * x * x * x); }

struct Activation {
  enum class Kind {
    // What follows a quantized product. GELU is in its tanh form.
    identity,
    relu,
    relu2,
    gelu,
    silu,
    // What only an attribute of a convolution or of a recurrent layer can name.
    tanh,
    sigmoid,
    affine,
    leaky_relu,
    thresholded_relu,
    scaled_tanh,
    hard_sigmoid,
    elu,
    softsign,
    softplus,
    clip,
  };

  Kind kind = Kind::identity;
  float alpha = 1, beta = 0, limit = INFINITY;
  bool limit_after = false;  // whether the limit is on the activated gate

  // For the first group of kinds alone, which keeps the others out of the products' kernels.
  SPILLWAY_SHARED float operator()(float x) const {
    switch (kind) {
      case Kind::relu:
        return x < 0 ? 0 : x;
      case Kind::relu2:
        return x < 0 ? 0 : x * x;
      case Kind::gelu:
        return x * sigmoid(gelu_logit(x));
      case Kind::silu:
        return (x < -FLT_MAX ? -FLT_MAX : x) * sigmoid(alpha * x);  // 0 where x has overflowed
      default:
        return x;
    }
  }

  // The gated form. Comparisons stand where fminf would turn a NaN into the limit.
  SPILLWAY_SHARED float operator()(float gate, float up) const {
    const float clamped = up > limit ? limit : up < -limit ? -limit : up;
    const float activated = (*this)(gate > limit && !limit_after ? limit : gate);
    return (activated > limit && limit_after ? limit : activated) * (clamped + beta);
  }

  // For every kind.
  SPILLWAY_SHARED float of_any_kind(float x) const {
    switch (kind) {
      case Kind::tanh:
        return tanhf(x);
      case Kind::sigmoid:
        return 1 / (1 + expf(-x));
      case Kind::affine:
        return alpha * x + beta;
      case Kind::leaky_relu:
        return x < 0 ? alpha * x : x;
      case Kind::thresholded_relu:
        return x > alpha ? x : 0;
      case Kind::scaled_tanh:
        return alpha * tanhf(beta * x);
      case Kind::hard_sigmoid:
        return fminf(fmaxf(alpha * x + beta, 0), 1);
      case Kind::elu:
        return x < 0 ? alpha * expm1f(x) : x;
      case Kind::softsign:
        return x / (1 + fabsf(x));
      case Kind::softplus:
        return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
      case Kind::clip:
        if (x < alpha) return alpha;
        return x > beta ? beta : x;
      default:
        return (*this)(x);
    }
  }
};

}  // namespace spillway

// The activations that an attribute of FusedConv or of a recurrent layer can name.
#pragma once

// X(name, how many of alpha and beta it takes, their defaults, formula of x)
#define SPILLWAY_ACTIVATIONS(X)                                  \
  X(Identity, 0, 0, 0, x)                                        \
  X(Relu, 0, 0, 0, x < 0 ? 0 : x)                                \
  X(Tanh, 0, 0, 0, tanhf(x))                                     \
  X(Sigmoid, 0, 0, 0, 1 / (1 + expf(-x)))                        \
  X(Affine, 2, 1, 0, (alpha * x) + beta)                         \
  X(LeakyRelu, 1, 0.01f, 0, x < 0 ? alpha * x : x)               \
  X(ThresholdedRelu, 1, 1, 0, x > alpha ? x : 0)                 \
  X(ScaledTanh, 2, 1, 1, tanhf((beta * x)) * alpha)              \
  X(HardSigmoid, 2, 0.2f, 0.5f, __saturatef((alpha * x) + beta)) \
  X(Elu, 1, 1, 0, x < 0 ? alpha * expm1f(x) : x)                 \
  X(Softsign, 0, 0, 0, x / (1 + fabsf(x)))                       \
  X(Softplus, 0, 0, 0, fmaxf(x, 0) + log1pf(expf(-fabsf(x))))    \
  X(Clip, 2, -INFINITY, INFINITY, x<alpha ? alpha : x> beta ? beta : x)

namespace spillway::cuda {

struct Activation {
  enum class Kind {
#define SPILLWAY_NAME(name, ...) name,
    SPILLWAY_ACTIVATIONS(SPILLWAY_NAME)
#undef SPILLWAY_NAME
  };

  Kind kind = Kind::Identity;
  float alpha = 0, beta = 0;
};

#ifdef __CUDACC__
static __device__ __noinline__ __attribute__((unused)) float activate(Activation activation, float x) {
  const auto [kind, alpha, beta] = activation;
  switch (kind) {
#define SPILLWAY_CASE(name, parameters, first, second, formula) \
  case Activation::Kind::name:                                  \
    return formula;
    SPILLWAY_ACTIVATIONS(SPILLWAY_CASE)
#undef SPILLWAY_CASE
  }
  return x;
}
#endif

}  // namespace spillway::cuda

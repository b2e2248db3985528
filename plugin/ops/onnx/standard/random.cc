// RandomNormal, RandomUniform, and their forms that take another tensor's shape.
#include "cuda/onnx/standard/random.h"

#include <bit>
#include <random>

#include "ops/onnx/standard/contract.h"
#include "ops/onnx/standard/list.h"

namespace spillway::ops {
namespace {

class RandomTensor : public Kernel {
 public:
  explicit RandomTensor(const Node& node) {
    check_type(node.input(0), cuda::kAnyType);
    check_type(node.output(0), cuda::kReals);
    if (const auto shape = node.ints_attribute("shape")) shape_.assign(shape->begin(), shape->end());
    const auto number = [&](const char* name, float usual) {
      return node.float_attribute(name).value_or(usual);
    };
    fixed_.normal = node.type.starts_with("RandomNormal");
    fixed_.offset = number(fixed_.normal ? "mean" : "low", 0);
    fixed_.scale = fixed_.normal ? number("scale", 1) : number("high", 1) - fixed_.offset;
    const std::optional<float> seed = node.float_attribute("seed");
    fixed_.seed = seed ? std::bit_cast<uint32_t>(*seed)
                       : uint64_t{std::random_device{}()} << 32 | std::random_device{}();
  }

  void run(Context& context) override {
    if (!draws_) {
      const auto stream = cuda::create_stream();  // the run's may be capturing
      draws_ = cuda::allocate_device(sizeof(uint64_t), "a count of draws");
      cuda::clear(draws_.get(), sizeof(uint64_t), stream.get());
      cuda::synchronize(stream.get());
    }
    const Tensor like = context.input(0), output = checked_output(context, like ? like.shape : shape_);
    cuda::Random problem = fixed_;
    problem.output = output.data, problem.type = output.type, problem.count = output.shape.elements();
    problem.draws = reinterpret_cast<uint64_t*>(draws_.get());
    cuda::generate(problem, context.stream());
  }

 private:
  cuda::Random fixed_{};
  Shape shape_;
  cuda::Owned<uint8_t> draws_;
};

}  // namespace

void add_random_operators(std::vector<Operator>& list) {
  for (const char* name : {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"})
    list.push_back(standard<RandomTensor>(name));
}

}  // namespace spillway::ops

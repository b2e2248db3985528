#include "cuda/onnx/dense/cudnn.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "cuda/onnx/dense/cudnn_abi.h"
#include "cuda/runtime/card.h"

namespace spillway::cuda {
namespace {

using namespace cudnn;
using Sizes = Convolution::Sizes;

constexpr int64_t kSmallWorkspace = 32 << 20;
constexpr size_t kMostRivals = 8;
constexpr int64_t kInput = 0, kWeights = 1, kOutput = 2;  // name the tensors to cuDNN

const Api& api() {
  static const Api opened;
  return opened;
}

void check_status(int status) {
  if (status == 0) return;
  char cause[512] = "";
  api().last_error(cause, sizeof cause);
  fail("cuDNN failed with ", api().status_text(status), ": ", cause);
}

// A shared handle, which keeps the descriptors that it refers to.
class Descriptor {
 public:
  explicit Descriptor(Constant kind) {
    void* made;
    check_status(api().create_descriptor(kind, &made));
    handle_.reset(made, api().destroy_descriptor);
  }

  void* get() const { return handle_.get(); }

  template <class T>
  Descriptor& set(Constant attribute, Constant type, const std::vector<T>& values) {
    check_status(api().set(get(), attribute, type, std::ssize(values), values.data()));
    return *this;
  }
  template <class T>
  Descriptor& set(Constant attribute, Constant type, T value) {
    return set(attribute, type, std::vector{value});
  }
  Descriptor& set(Constant attribute, const Descriptor& part) {
    parts_.push_back(part);
    return set(attribute, CUDNN_TYPE_BACKEND_DESCRIPTOR, part.get());
  }
  Descriptor& finalize() { return check_status(api().finalize(get())), *this; }

  // Returns how many values there are.
  int64_t read(Constant attribute, Constant type, int64_t room, void* values) const {
    int64_t count = 0;
    check_status(api().get(get(), attribute, type, room, &count, values));
    return count;
  }

  std::vector<Descriptor> read_parts(Constant attribute, Constant kind, int64_t room) const {
    std::vector<Descriptor> found;
    std::vector<void*> handles;
    while (std::ssize(found) < room) handles.push_back(found.emplace_back(kind).get());
    const int64_t count = room ? read(attribute, CUDNN_TYPE_BACKEND_DESCRIPTOR, room, handles.data()) : 0;
    found.erase(found.begin() + std::min(count, room), found.end());
    for (Descriptor& part : found) part.parts_.push_back(*this);
    return found;
  }

 private:
  std::vector<Descriptor> parts_;
  std::shared_ptr<void> handle_;
};

Descriptor tensor(int64_t id, const void* data, DType type, const Sizes& shape) {
  Sizes strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), int64_t{1}, std::multiplies());
  const Constant code = type == DType::f32   ? CUDNN_DATA_FLOAT
                        : type == DType::f16 ? CUDNN_DATA_HALF
                                             : CUDNN_DATA_BFLOAT16;
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, code)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, shape)
      .set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, int64_t{alignment_of(data)})
      .finalize();
}

// A transposed convolution is the gradient of an ordinary one with respect to its input.
Descriptor operation(const Convolution& p) {
  const Descriptor window =
      Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
          .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
          .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
          .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{std::ssize(p.pads)})
          .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, p.pads)
          .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, p.pads)
          .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, p.dilations)
          .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, p.strides)
          .finalize();
  const Descriptor input = tensor(kInput, p.input, p.type, p.input_shape);
  const Descriptor weights = tensor(kWeights, p.weights, p.type, p.weight_shape);
  const Descriptor output = tensor(kOutput, p.output, p.type, p.output_shape);
  if (p.transposed) {
    return Descriptor(CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR)
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY, input)
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, weights)
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, output)
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC, window)
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA, CUDNN_TYPE_FLOAT, 1.f)
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA, CUDNN_TYPE_FLOAT, 0.f)
        .finalize();
  }
  return Descriptor(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, input)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, weights)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, output)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, window)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, 1.f)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, 0.f)
      .finalize();
}

// Configured engines, best first.
std::vector<Descriptor> suggestions(const Descriptor& graph, Constant mode) {
  Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
      .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
      .finalize();
  const int64_t count =
      heuristics.read(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr);
  return heuristics.read_parts(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count);
}

bool is_exact_enough(const Descriptor& configured, DType type, const Cudnn::Settings& settings) {
  const Descriptor engine =
      configured.read_parts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
  int notes[32];
  const int64_t count =
      engine.read(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, std::ssize(notes), notes);
  return std::none_of(notes, notes + count, [&](int note) {
    return note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
           note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION ||
           (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && type == DType::f32 && !settings.tf32) ||
           (note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC && settings.deterministic);
  });
}

void execute(void* handle, const Descriptor& plan, const Buffers& at, void* workspace, Stream stream) {
  Descriptor buffers(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  buffers.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, Sizes{kInput, kWeights, kOutput})
      .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
           std::vector<const void*>{at.a, at.b, at.output})
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
      .finalize();
  check_status(api().set_stream(handle, stream));
  check_status(api().execute(handle, plan.get(), buffers.get()));
}

}  // namespace

void Cudnn::open() { api(); }

void Cudnn::convolve(const Convolution& p, const Scratch& scratch, Stream stream) {
  PlanCache::Key key{int(p.type), p.transposed, alignment_of(p.input), alignment_of(p.weights),
                     alignment_of(p.output)};
  for (const Sizes* sizes :
       {&p.input_shape, &p.weight_shape, &p.output_shape, &p.pads, &p.strides, &p.dilations})
    key.insert(key.end(), sizes->begin(), sizes->end());
  const int64_t bytes =
      std::reduce(p.output_shape.begin(), p.output_shape.end(), int64_t{size_of(p.type)}, std::multiplies());
  plans_.run(
      key, [&] { return propose(p); }, {p.input, p.weights, nullptr, p.output, bytes}, scratch, stream);
}

std::vector<Plan> Cudnn::propose(const Convolution& p) {
  if (!handle_) {
    void* made;
    check_status(api().create(&made));
    handle_.reset(made, api().destroy);
  }
  Descriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation(p))
      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle_.get())
      .finalize();

  const int64_t most_bytes =
      settings_.small_workspace ? kSmallWorkspace : std::max(kSmallWorkspace, memory_capacity().free / 2);
  std::vector<Plan> plans;
  for (const Constant mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    if (settings_.fallback_only && mode != CUDNN_HEUR_MODE_FALLBACK) continue;
    for (const Descriptor& configured : suggestions(graph, mode)) {
      if (!is_exact_enough(configured, p.type, settings_)) continue;
      Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
      plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle_.get())
          .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configured);
      if (api().finalize(plan.get()) != 0) continue;  // a suggestion may turn out not to fit
      int64_t bytes;
      plan.read(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &bytes);
      if (bytes > most_bytes) continue;
      plans.push_back({bytes, [handle = handle_, plan](const Buffers& at, void* workspace, Stream stream) {
                         execute(handle.get(), plan, at, workspace, stream);
                       }});
      if (!settings_.tune || plans.size() == kMostRivals) break;
    }
    if (!plans.empty()) return plans;
  }
  fail("cuDNN has no plan for these shapes within ", most_bytes, " bytes of workspace");
}

}  // namespace spillway::cuda

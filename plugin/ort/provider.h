// The execution provider of one session: what the two devices share.
#pragma once

#include <atomic>
#include <list>

#include "ort/context.h"
#include "ort/partition.h"

namespace spillway::ort {

inline const std::string kOptionPrefix =
    "ep.spillwayexecutionprovider.";  // the runtime lowers the provider's name

// What a session asks for.
struct Settings {
  Entries entries;
  Log log;
  Options options;
  std::shared_ptr<Budget> budget;  // on a GPU
  std::string refusal;             // why the session must fail, or empty

  std::string entry(Text key) const;  // empty where it is not set
};

Settings read_settings(const Api& api, const OrtSessionOptions* options, const OrtLogger* logger);

// Shared by the runtime's reference and by every kernel.
class Provider : public OrtEp, public std::enable_shared_from_this<Provider> {
 public:
  virtual ~Provider() = default;

  // The runtime's reference.
  OrtEp* retain();
  static void release(OrtEp* provider) noexcept;

  const Api api;

 protected:
  Provider(const Api& runtime, ops::Device device, const Settings& settings);

  // Makes the session's device current for as long as the result lives.
  virtual std::shared_ptr<void> enter() const { return nullptr; }
  virtual void execute(ops::Kernel& kernel, const Call& call) = 0;

  // The runtime copies the weights between the last call of the first and the first call of the second.
  virtual void after_partitioning(double /* weight_bytes */) {}
  virtual void before_kernel() {}
  virtual OrtKernelImpl* create_control_flow(const ops::Operator&, const OrtKernelInfo*) {
    fail("this device has no control flow");
  }

  // For the run that is starting: the dynamic options, then the entries of `options`, which a replay lacks.
  RunEntries take_run_entries(const OrtRunOptions* options);
  int kernel_count() const { return kernel_count_; }

  std::unique_ptr<ops::Session> session_;

 private:
  struct BoundKernel;
  struct KernelAdapter;
  struct FusionAdapter;
  struct Registration {
    Provider& provider;
    const ops::Operator& op;
  };

  void add_kernel(const ops::Operator& op);
  void get_capability(const OrtGraph* graph, OrtEpGraphSupportInfo* support);
  std::vector<Claim> partition(const OrtGraph* graph);
  void compile(const OrtGraph**, const OrtNode** nodes, size_t count, OrtNodeComputeInfo** kernels,
               OrtNode**);
  void get_kernel_registry(const OrtKernelRegistry** registry) { *registry = registry_.get(); }
  void set_dynamic_options(const Text* keys, const Text* values, size_t count);
  void accept_run_entry(RunEntries& entries, const std::string& key, const std::string& value);
  void place_experts_if_complete();

  std::shared_ptr<Provider> self_;
  std::string refusal_;
  ExternalFiles files_;
  Partitioner partitioner_;
  std::map<std::string, Fusion> fusions_;  // of the graph that was partitioned last, by their first outputs
  std::list<Registration> registrations_;
  Handle<OrtKernelRegistry> registry_;
  int kernel_count_ = 0;
  std::mutex entries_mutex_;
  RunEntries dynamic_entries_;
  std::set<std::string> warned_;
};

std::shared_ptr<Provider> make_cpu_provider(const Api& api, Settings settings);
std::shared_ptr<Provider> make_gpu_provider(const Api& api, int ordinal, Settings settings);

}  // namespace spillway::ort

// The types of ONNX Runtime's C ABI that the plugin uses, and the tables of callbacks that it fills.
// Members keep the runtime's names and order; a `void*` is a callback that the plugin leaves unset.
#pragma once

#include <cstddef>
#include <cstdint>

namespace spillway::ort {

inline constexpr uint32_t kOldestVersion = 24, kNewestVersion = 32;  // minor versions of the runtime

struct OrtCustomOpDomain;
struct OrtEpDevice;
struct OrtEpGraphSupportInfo;
struct OrtExternalInfo;  // OrtExternalInitializerInfo
struct OrtGraph;
struct OrtHardwareDevice;
struct OrtKernelContext;
struct OrtKernelDef;
struct OrtKernelDefBuilder;
struct OrtKernelInfo;
struct OrtKernelRegistry;
struct OrtKeyValuePairs;
struct OrtLogger;
struct OrtMemoryDevice;
struct OrtMemoryInfo;
struct OrtNode;
struct OrtNodeComputeContext;
struct OrtOpAttr;
struct OrtProfilingEvent;
struct OrtProfilingEventsContainer;
struct OrtRunOptions;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtSyncStream;
struct OrtTensorInfo;  // OrtTensorTypeAndShapeInfo
struct OrtTypeInfo;
struct OrtValue;
struct OrtValueInfo;

using Status = OrtStatus*;  // null on success
using Text = const char*;

enum class ErrorCode { fail = 1, not_implemented = 9 };
enum class DeviceType { cpu, gpu };  // of hardware and of memory
enum class MemoryType { standard = 0, host_accessible = 5 };
enum class Placement { host_input = -2, host_output = -1, standard = 0 };
enum class AttributeType { integer = 1, integers = 2, real = 3, reals = 4, string = 5, strings = 6 };
enum class Presence { required, optional };
enum class CapturePolicy { all_nodes_on_provider, allow_cpu_for_shapes };
enum class EventCategory { kernel = 2 };

struct OrtResourceCount {
  uint32_t kind;  // 1 for bytes
  uint32_t reserved;
  uint64_t value;  // the runtime's struct has room for more
};

struct OrtApiBase {
  const void* (*GetApi)(uint32_t version);
  Text (*GetVersionString)();
};

struct OrtAllocator {
  uint32_t version;
  void* (*Alloc)(OrtAllocator*, size_t);
  void (*Free)(OrtAllocator*, void*);
  const OrtMemoryInfo* (*Info)(const OrtAllocator*);
  void* Reserve;
  void* GetStats;
  void* AllocOnStream;
  void* Shrink;
};

struct OrtDataTransferImpl {
  uint32_t ort_version_supported;
  void (*Release)(OrtDataTransferImpl*);
  bool (*CanCopy)(const OrtDataTransferImpl*, const OrtMemoryDevice* from, const OrtMemoryDevice* to);
  Status (*CopyTensors)(OrtDataTransferImpl*, const OrtValue** from, OrtValue** to, OrtSyncStream**, size_t);
};

struct OrtSyncNotificationImpl {
  uint32_t ort_version_supported;
  void (*Release)(OrtSyncNotificationImpl*);
  Status (*Activate)(OrtSyncNotificationImpl*);
  Status (*WaitOnDevice)(OrtSyncNotificationImpl*, OrtSyncStream* consumer);
  Status (*WaitOnHost)(OrtSyncNotificationImpl*);
};

struct OrtSyncStreamImpl {
  uint32_t ort_version_supported;
  void (*Release)(OrtSyncStreamImpl*);
  void* (*GetHandle)(OrtSyncStreamImpl*);
  Status (*CreateNotification)(OrtSyncStreamImpl*, OrtSyncNotificationImpl**);
  Status (*Flush)(OrtSyncStreamImpl*);
  Status (*OnSessionRunEnd)(OrtSyncStreamImpl*);
};

struct OrtKernelImpl {
  uint32_t ort_version_supported;
  uint32_t flags;
  Status (*Compute)(OrtKernelImpl*, OrtKernelContext*);
  void (*Release)(OrtKernelImpl*);
  void* PrePackWeight;
  void* SetSharedPrePackedWeight;
};

using KernelCreator = Status (*)(void* state, const OrtKernelInfo*, OrtKernelImpl**);

struct OrtNodeComputeInfo {
  uint32_t ort_version_supported;
  Status (*CreateState)(OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state);
  Status (*Compute)(OrtNodeComputeInfo*, void* state, OrtKernelContext*);
  void (*ReleaseState)(OrtNodeComputeInfo*, void* state);
};

struct OrtLoopKernelHelper {
  uint32_t ort_version_supported;
  void (*Release)(OrtLoopKernelHelper*);
  Status (*ConcatOutput)(OrtLoopKernelHelper*, void* stream, const OrtValue* const*, size_t, void* to,
                         size_t bytes);
};

struct OrtScanKernelHelper {
  uint32_t ort_version_supported;
  void (*Release)(OrtScanKernelHelper*);
  Status (*Transpose)(OrtScanKernelHelper*, const size_t* order, size_t, const OrtValue* from, OrtSyncStream*,
                      OrtValue* to);
};

struct OrtEpProfilerImpl {
  uint32_t ort_version_supported;
  void (*Release)(OrtEpProfilerImpl*);
  Status (*StartProfiling)(OrtEpProfilerImpl*, int64_t nanoseconds_so_far);
  Status (*StartEvent)(OrtEpProfilerImpl*, uint64_t id);
  Status (*StopEvent)(OrtEpProfilerImpl*, uint64_t id, const OrtProfilingEvent*);
  Status (*EndProfiling)(OrtEpProfilerImpl*, OrtProfilingEventsContainer*);
};

struct OrtCustomOp {
  uint32_t version;
  void* CreateKernel;
  Text (*GetName)(const OrtCustomOp*);
  Text (*GetExecutionProviderType)(const OrtCustomOp*);
  int (*GetInputType)(const OrtCustomOp*, size_t);
  size_t (*GetInputTypeCount)(const OrtCustomOp*);
  int (*GetOutputType)(const OrtCustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const OrtCustomOp*);
  void* KernelCompute;
  void* KernelDestroy;
  Presence (*GetInputCharacteristic)(const OrtCustomOp*, size_t);
  Presence (*GetOutputCharacteristic)(const OrtCustomOp*, size_t);
  Placement (*GetInputMemoryType)(const OrtCustomOp*, size_t);
  void* GetVariadicInputMinArity;
  void* GetVariadicInputHomogeneity;
  void* GetVariadicOutputMinArity;
  void* GetVariadicOutputHomogeneity;
  void* CreateKernelV2;
  void* KernelComputeV2;
  Status (*InferOutputShapeFn)(const OrtCustomOp*, OrtShapeInferContext*);
  void* GetStartVersion;
  void* GetEndVersion;
  void* GetMayInplace;
  void* ReleaseMayInplace;
  void* GetAliasMap;
  void* ReleaseAliasMap;
};

struct OrtEp {
  uint32_t ort_version_supported;
  Text (*GetName)(const OrtEp*);
  Status (*GetCapability)(OrtEp*, const OrtGraph*, OrtEpGraphSupportInfo*);
  Status (*Compile)(OrtEp*, const OrtGraph**, const OrtNode**, size_t, OrtNodeComputeInfo**, OrtNode**);
  void (*ReleaseNodeComputeInfos)(OrtEp*, OrtNodeComputeInfo**, size_t);
  void* GetPreferredDataLayout;
  void* ShouldConvertDataLayoutForOp;
  Status (*SetDynamicOptions)(OrtEp*, const Text* keys, const Text* values, size_t);
  Status (*OnRunStart)(OrtEp*, const OrtRunOptions*);
  Status (*OnRunEnd)(OrtEp*, const OrtRunOptions*, bool synchronize);
  Status (*CreateAllocator)(OrtEp*, const OrtMemoryInfo*, OrtAllocator**);
  Status (*CreateSyncStreamForDevice)(OrtEp*, const OrtMemoryDevice*, OrtSyncStreamImpl**);
  void* GetCompiledModelCompatibilityInfo;
  Status (*GetKernelRegistry)(OrtEp*, const OrtKernelRegistry**);
  Status (*IsConcurrentRunSupported)(OrtEp*, bool*);
  Status (*Sync)(OrtEp*);                                              // since 1.25
  Status (*CreateProfiler)(OrtEp*, OrtEpProfilerImpl**);               // since 1.25
  bool (*IsGraphCaptureEnabled)(const OrtEp*);                         // since 1.26
  bool (*IsGraphCaptured)(const OrtEp*, int id);                       // since 1.26
  Status (*ReplayGraph)(OrtEp*, int id);                               // since 1.26
  CapturePolicy (*GetGraphCaptureNodeAssignmentPolicy)(const OrtEp*);  // since 1.26
  Status (*GetAvailableResource)(const OrtEp*, OrtResourceCount*);     // since 1.26
  Status (*OnSessionInitializationEnd)(OrtEp*);                        // since 1.27
  void* GetDefaultMemoryDevice;
  Status (*ReleaseCapturedGraph)(OrtEp*, int id);  // since 1.27
  void* GetWeightlessSupport;
  void* GetEpContextDataCallbackSupport;
};

struct OrtEpFactory {
  uint32_t ort_version_supported;
  Text (*GetName)(const OrtEpFactory*);
  Text (*GetVendor)(const OrtEpFactory*);
  Status (*GetSupportedDevices)(OrtEpFactory*, const OrtHardwareDevice* const*, size_t, OrtEpDevice**,
                                size_t room, size_t* count);
  Status (*CreateEp)(OrtEpFactory*, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const* metadata,
                     size_t, const OrtSessionOptions*, const OrtLogger*, OrtEp**);
  void (*ReleaseEp)(OrtEpFactory*, OrtEp*);
  uint32_t (*GetVendorId)(const OrtEpFactory*);
  Text (*GetVersion)(const OrtEpFactory*);
  void* ValidateCompiledModelCompatibilityInfo;
  Status (*CreateAllocator)(OrtEpFactory*, const OrtMemoryInfo*, const OrtKeyValuePairs*, OrtAllocator**);
  void (*ReleaseAllocator)(OrtEpFactory*, OrtAllocator*);
  Status (*CreateDataTransfer)(OrtEpFactory*, OrtDataTransferImpl**);
  bool (*IsStreamAware)(const OrtEpFactory*);
  Status (*CreateSyncStreamForDevice)(OrtEpFactory*, const OrtMemoryDevice*, const OrtKeyValuePairs*,
                                      OrtSyncStreamImpl**);
  void* GetHardwareDeviceIncompatibilityDetails;
  void* CreateExternalResourceImporterForDevice;
  Status (*GetNumCustomOpDomains)(OrtEpFactory*, size_t*);
  Status (*GetCustomOpDomains)(OrtEpFactory*, OrtCustomOpDomain**, size_t);
  void* InitGraphicsInterop;
  void* DeinitGraphicsInterop;
  void* SelectBestModelCandidate;
  Status (*GetDeviceMemoryCapacity)(OrtEpFactory*, const OrtEpDevice*, MemoryType, uint64_t* total,
                                    uint64_t* free);  // since 1.32
};

}  // namespace spillway::ort

// The functions of ONNX Runtime that the plugin calls, as typed positions in its two tables.
#pragma once

#include "ort_types.h"

namespace spillway::ort {

enum class Table { core, ep };  // OrtApi and OrtEpApi

// `since` is the minor version of the runtime that brought the function, or 1 for the oldest ones.
template <Table table, int index, int since, class Signature>
struct Slot {};

namespace fn {

template <int index, int since, class Signature>
using Core = Slot<Table::core, index, since, Signature>;
template <int index, int since, class Signature>
using Ep = Slot<Table::ep, index, since, Signature>;

// Errors, logging and options.
constexpr Core<0, 1, Status(ErrorCode, Text)> CreateStatus;
constexpr Core<2, 1, Text(const OrtStatus*)> GetErrorMessage;
constexpr Core<93, 1, void(OrtStatus*)> ReleaseStatus;
constexpr Core<247, 15,
               Status(const OrtLogger*, int severity, Text message, Text file, int line, Text function)>
    Logger_LogMessage;
constexpr Core<317, 22, const void*()> GetEpApi;
constexpr Core<295, 22, void(OrtKeyValuePairs**)> CreateKeyValuePairs;
constexpr Core<296, 22, void(OrtKeyValuePairs*, Text, Text)> AddKeyValuePair;
constexpr Core<297, 22, Text(const OrtKeyValuePairs*, Text)> GetKeyValue;
constexpr Core<298, 22, void(const OrtKeyValuePairs*, const Text** keys, const Text** values, size_t*)>
    GetKeyValuePairs;
constexpr Core<300, 22, void(OrtKeyValuePairs*)> ReleaseKeyValuePairs;
constexpr Core<373, 23, Text(const OrtRunOptions*, Text)> GetRunConfigEntry;
constexpr Core<379, 23, Status(const OrtSessionOptions*, OrtKeyValuePairs**)> GetSessionOptionsConfigEntries;

// Devices and memory.
constexpr Core<78, 1, Status(OrtAllocator**)> GetAllocatorWithDefaultOptions;
constexpr Core<94, 1, void(OrtMemoryInfo*)> ReleaseMemoryInfo;
constexpr Core<307, 22, DeviceType(const OrtHardwareDevice*)> HardwareDevice_Type;
constexpr Core<311, 22, const OrtKeyValuePairs*(const OrtHardwareDevice*)> HardwareDevice_Metadata;
constexpr Core<314, 22, const OrtKeyValuePairs*(const OrtEpDevice*)> EpDevice_EpMetadata;
constexpr Core<320, 23,
               Status(Text name, DeviceType, uint32_t vendor, int32_t device, MemoryType, size_t alignment,
                      int allocator_type, OrtMemoryInfo**)>
    CreateMemoryInfo_V2;
constexpr Core<384, 23, void*(OrtSyncStream*)> SyncStream_GetHandle;

// Tensors and their types.
constexpr Core<55, 1, Status(const OrtTypeInfo*, const OrtTensorInfo**)> CastTypeInfoToTensorInfo;
constexpr Core<57, 1, Status(OrtTensorInfo**)> CreateTensorTypeAndShapeInfo;
constexpr Core<58, 1, Status(OrtTensorInfo*, int)> SetTensorElementType;
constexpr Core<59, 1, Status(OrtTensorInfo*, const int64_t*, size_t)> SetDimensions;
constexpr Core<60, 1, Status(const OrtTensorInfo*, int*)> GetTensorElementType;
constexpr Core<61, 1, Status(const OrtTensorInfo*, size_t*)> GetDimensionsCount;
constexpr Core<62, 1, Status(const OrtTensorInfo*, int64_t*, size_t)> GetDimensions;
constexpr Core<63, 1, Status(const OrtTensorInfo*, Text*, size_t)> GetSymbolicDimensions;
constexpr Core<96, 1, void(OrtValue*)> ReleaseValue;
constexpr Core<98, 1, void(OrtTypeInfo*)> ReleaseTypeInfo;
constexpr Core<99, 1, void(OrtTensorInfo*)> ReleaseTensorTypeAndShapeInfo;
constexpr Core<271, 17, Status(OrtTensorInfo*, Text*, size_t)> SetSymbolicDimensions;
constexpr Core<318, 23, Status(const OrtValue*, size_t*)> GetTensorSizeInBytes;
constexpr Core<378, 23, Status(const OrtValue*, const void**)> GetTensorData;
constexpr Core<390, 24, bool(const OrtTensorInfo*)> TensorTypeAndShape_HasShape;
constexpr Core<414, 24, Status(const OrtValue*, int* type, const int64_t**, size_t* rank)>
    GetTensorElementTypeAndShapeDataReference;

// Schemas.
constexpr Core<26, 1, Status(Text, OrtCustomOpDomain**)> CreateCustomOpDomain;
constexpr Core<27, 1, Status(OrtCustomOpDomain*, const OrtCustomOp*)> CustomOpDomain_Add;
constexpr Core<28, 1, Status(OrtSessionOptions*, OrtCustomOpDomain*)> AddCustomOpDomain;
constexpr Core<101, 1, void(OrtCustomOpDomain*)> ReleaseCustomOpDomain;
constexpr Core<267, 17, Status(const OrtShapeInferContext*, size_t*)> ShapeInferContext_GetInputCount;
constexpr Core<268, 17, Status(const OrtShapeInferContext*, size_t, OrtTensorInfo**)>
    ShapeInferContext_GetInputTypeShape;
constexpr Core<269, 17, Status(const OrtShapeInferContext*, Text, const OrtOpAttr**)>
    ShapeInferContext_GetAttribute;
constexpr Core<270, 17, Status(const OrtShapeInferContext*, size_t, const OrtTensorInfo*)>
    ShapeInferContext_SetOutputTypeShape;

// Graphs.
constexpr Core<272, 17, Status(const OrtOpAttr*, AttributeType, void*, size_t bytes, size_t* needed)>
    ReadOpAttr;
constexpr Core<289, 22, Status(const OrtValueInfo*, Text*)> GetValueInfoName;
constexpr Core<290, 22, Status(const OrtValueInfo*, const OrtTypeInfo**)> GetValueInfoTypeInfo;
constexpr Core<326, 23, Status(const OrtValueInfo*, const OrtValue**)> ValueInfo_GetInitializerValue;
constexpr Core<327, 23, Status(const OrtValueInfo*, OrtExternalInfo**)> ValueInfo_GetExternalInitializerInfo;
constexpr Core<331, 23, Status(const OrtValueInfo*, bool*)> ValueInfo_IsConstantInitializer;
constexpr Core<333, 23, Status(const OrtGraph*, Text*)> Graph_GetName;
constexpr Core<334, 23, Status(const OrtGraph*, Text*)> Graph_GetModelPath;
constexpr Core<338, 23, Status(const OrtGraph*, size_t*)> Graph_GetNumInputs;
constexpr Core<339, 23, Status(const OrtGraph*, const OrtValueInfo**, size_t)> Graph_GetInputs;
constexpr Core<340, 23, Status(const OrtGraph*, size_t*)> Graph_GetNumOutputs;
constexpr Core<341, 23, Status(const OrtGraph*, const OrtValueInfo**, size_t)> Graph_GetOutputs;
constexpr Core<344, 23, Status(const OrtGraph*, size_t*)> Graph_GetNumNodes;
constexpr Core<345, 23, Status(const OrtGraph*, const OrtNode**, size_t)> Graph_GetNodes;
constexpr Core<346, 23, Status(const OrtGraph*, const OrtNode**)> Graph_GetParentNode;
constexpr Core<349, 23, Status(const OrtNode*, Text*)> Node_GetName;
constexpr Core<350, 23, Status(const OrtNode*, Text*)> Node_GetOperatorType;
constexpr Core<351, 23, Status(const OrtNode*, Text*)> Node_GetDomain;
constexpr Core<352, 23, Status(const OrtNode*, int*)> Node_GetSinceVersion;
constexpr Core<353, 23, Status(const OrtNode*, size_t*)> Node_GetNumInputs;
constexpr Core<354, 23, Status(const OrtNode*, const OrtValueInfo**, size_t)> Node_GetInputs;
constexpr Core<355, 23, Status(const OrtNode*, size_t*)> Node_GetNumOutputs;
constexpr Core<356, 23, Status(const OrtNode*, const OrtValueInfo**, size_t)> Node_GetOutputs;
constexpr Core<357, 23, Status(const OrtNode*, size_t*)> Node_GetNumImplicitInputs;
constexpr Core<358, 23, Status(const OrtNode*, const OrtValueInfo**, size_t)> Node_GetImplicitInputs;
constexpr Core<359, 23, Status(const OrtNode*, size_t*)> Node_GetNumAttributes;
constexpr Core<360, 23, Status(const OrtNode*, const OrtOpAttr**, size_t)> Node_GetAttributes;
constexpr Core<362, 23, Status(const OrtOpAttr*, OrtValue**)> OpAttr_GetTensorAttributeAsOrtValue;
constexpr Core<363, 23, Status(const OrtOpAttr*, AttributeType*)> OpAttr_GetType;
constexpr Core<364, 23, Status(const OrtOpAttr*, Text*)> OpAttr_GetName;
constexpr Core<368, 23, Status(const OrtNode*, Text*)> Node_GetEpName;
constexpr Core<369, 23, void(OrtExternalInfo*)> ReleaseExternalInitializerInfo;
constexpr Core<370, 23, Text(const OrtExternalInfo*)> ExternalInitializerInfo_GetFilePath;
constexpr Core<371, 23, int64_t(const OrtExternalInfo*)> ExternalInitializerInfo_GetFileOffset;

// Creating a kernel.
constexpr Core<85, 1, Status(const OrtKernelInfo*, Text, float*)> KernelInfoGetAttribute_float;
constexpr Core<86, 1, Status(const OrtKernelInfo*, Text, int64_t*)> KernelInfoGetAttribute_int64;
constexpr Core<87, 1, Status(const OrtKernelInfo*, Text, char*, size_t*)> KernelInfoGetAttribute_string;
constexpr Core<162, 1, Status(const OrtKernelInfo*, Text, float*, size_t*)> KernelInfoGetAttributeArray_float;
constexpr Core<163, 1, Status(const OrtKernelInfo*, Text, int64_t*, size_t*)>
    KernelInfoGetAttributeArray_int64;
constexpr Core<230, 14, Status(const OrtKernelInfo*, size_t*)> KernelInfo_GetInputCount;
constexpr Core<231, 14, Status(const OrtKernelInfo*, size_t*)> KernelInfo_GetOutputCount;
constexpr Core<232, 14, Status(const OrtKernelInfo*, size_t, char*, size_t*)> KernelInfo_GetInputName;
constexpr Core<233, 14, Status(const OrtKernelInfo*, size_t, char*, size_t*)> KernelInfo_GetOutputName;
constexpr Core<234, 14, Status(const OrtKernelInfo*, size_t, OrtTypeInfo**)> KernelInfo_GetInputTypeInfo;
constexpr Core<235, 14, Status(const OrtKernelInfo*, size_t, OrtTypeInfo**)> KernelInfo_GetOutputTypeInfo;
constexpr Core<236, 1, Status(const OrtKernelInfo*, Text, OrtAllocator*, OrtValue**)>
    KernelInfoGetAttribute_tensor;
constexpr Core<244, 15, Status(const OrtKernelInfo*, char*, size_t*)> KernelInfo_GetNodeName;
constexpr Core<249, 15, Status(const OrtKernelInfo*, size_t, int* is_constant, const OrtValue**)>
    KernelInfoGetConstantInput_tensor;
constexpr Core<394, 24, Status(const OrtKernelInfo*, int*)> KernelInfo_GetOperatorSinceVersion;
constexpr Core<417, 25, Status(const OrtKernelInfo*, Text, OrtAllocator*, char***, size_t*)>
    KernelInfoGetAttributeArray_string;

// Running a kernel.
constexpr Core<90, 1, Status(const OrtKernelContext*, size_t, const OrtValue**)> KernelContext_GetInput;
constexpr Core<91, 1, Status(OrtKernelContext*, size_t, const int64_t*, size_t rank, OrtValue**)>
    KernelContext_GetOutput;
constexpr Core<193, 1, Status(const OrtKernelContext*, void**)> KernelContext_GetGPUComputeStream;
constexpr Core<274, 17,
               Status(const OrtKernelContext*, void (*)(void*, size_t), size_t count, size_t batches, void*)>
    KernelContext_ParallelFor;

// Devices and memory.
constexpr Ep<0, 22,
             Status(OrtEpFactory*, const OrtHardwareDevice*, const OrtKeyValuePairs* metadata,
                    const OrtKeyValuePairs* options, OrtEpDevice**)>
    CreateEpDevice;
constexpr Ep<5, 23, Status(OrtEpDevice*, const OrtMemoryInfo*)> EpDevice_AddAllocatorInfo;
constexpr Ep<6, 23, const OrtMemoryDevice*(const OrtMemoryInfo*)> MemoryInfo_GetMemoryDevice;
constexpr Ep<7, 23, const OrtMemoryDevice*(const OrtValue*)> Value_GetMemoryDevice;
constexpr Ep<9, 23, DeviceType(const OrtMemoryDevice*)> MemoryDevice_GetDeviceType;
constexpr Ep<10, 23, MemoryType(const OrtMemoryDevice*)> MemoryDevice_GetMemoryType;
constexpr Ep<11, 23, uint32_t(const OrtMemoryDevice*)> MemoryDevice_GetVendorId;
constexpr Ep<12, 23, uint32_t(const OrtMemoryDevice*)> MemoryDevice_GetDeviceId;
constexpr Ep<13, 23, const OrtSyncStreamImpl*(const OrtSyncStream*)> SyncStream_GetImpl;
constexpr Ep<16, 24,
             Status(DeviceType, uint32_t vendor, uint32_t device, Text vendor_name, const OrtKeyValuePairs*,
                    OrtHardwareDevice**)>
    CreateHardwareDevice;
constexpr Ep<17, 24, void(OrtHardwareDevice*)> ReleaseHardwareDevice;

// Partitioning and the kernel registry.
constexpr Ep<2, 23, Status(OrtEpGraphSupportInfo*, const OrtNode* const*, size_t, const void* options)>
    EpGraphSupportInfo_AddNodesToFuse;
constexpr Ep<3, 23, Status(OrtEpGraphSupportInfo*, const OrtNode*)> EpGraphSupportInfo_AddSingleNode;
constexpr Ep<18, 24, Status(OrtKernelRegistry**)> CreateKernelRegistry;
constexpr Ep<19, 24, void(OrtKernelRegistry*)> ReleaseKernelRegistry;
constexpr Ep<20, 24, Status(OrtKernelRegistry*, const OrtKernelDef*, KernelCreator, void* state)>
    KernelRegistry_AddKernel;
constexpr Ep<21, 24, Status(OrtKernelDefBuilder**)> CreateKernelDefBuilder;
constexpr Ep<22, 24, void(OrtKernelDefBuilder*)> ReleaseKernelDefBuilder;
constexpr Ep<23, 24, Status(OrtKernelDefBuilder*, Text)> KernelDefBuilder_SetOperatorType;
constexpr Ep<24, 24, Status(OrtKernelDefBuilder*, Text)> KernelDefBuilder_SetDomain;
constexpr Ep<25, 24, Status(OrtKernelDefBuilder*, int first, int last)> KernelDefBuilder_SetSinceVersion;
constexpr Ep<26, 24, Status(OrtKernelDefBuilder*, Text)> KernelDefBuilder_SetExecutionProvider;
constexpr Ep<27, 24, Status(OrtKernelDefBuilder*, size_t, Placement)> KernelDefBuilder_SetInputMemType;
constexpr Ep<28, 24, Status(OrtKernelDefBuilder*, size_t, Placement)> KernelDefBuilder_SetOutputMemType;
constexpr Ep<30, 24, Status(OrtKernelDefBuilder*, const int* inputs, const int* outputs, size_t)>
    KernelDefBuilder_AddInputOutputAliases;
constexpr Ep<32, 24, Status(OrtKernelDefBuilder*, OrtKernelDef**)> KernelDefBuilder_Build;
constexpr Ep<33, 24, void(OrtKernelDef*)> ReleaseKernelDef;
constexpr Ep<45, 24, Status(const OrtKernelInfo*, OrtKernelImpl**)> CreateIfKernel;
constexpr Ep<46, 24, Status(const OrtKernelInfo*, OrtLoopKernelHelper*, OrtKernelImpl**)> CreateLoopKernel;
constexpr Ep<47, 24, Status(const OrtKernelInfo*, OrtScanKernelHelper*, OrtKernelImpl**)> CreateScanKernel;

// Profiling. Times are in microseconds.
constexpr Ep<65, 25,
             Status(EventCategory, int32_t process, int32_t thread, Text name, int64_t start,
                    int64_t duration, const Text* keys, const Text* values, size_t, OrtProfilingEvent**)>
    CreateProfilingEvent;
constexpr Ep<66, 25, void(OrtProfilingEvent*)> ReleaseProfilingEvent;
constexpr Ep<72, 25, Status(OrtProfilingEventsContainer*, const OrtProfilingEvent* const*, size_t)>
    ProfilingEventsContainer_AddEvents;

}  // namespace fn
}  // namespace spillway::ort

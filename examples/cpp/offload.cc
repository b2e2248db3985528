// Runs a model with one float input on ones, with its experts offloaded, and prints its first output.
#include <onnxruntime_cxx_api.h>
#include <spillway.h>

#include <algorithm>
#include <iostream>
#include <stdexcept>
#include <string>
#include <string_view>

constexpr const char* kProvider = "SpillwayExecutionProvider";

// A GPU if the provider offers one, or else its CPU device.
Ort::ConstEpDevice choose_device(const Ort::Env& environment) {
  for (const auto type : {OrtHardwareDeviceType_GPU, OrtHardwareDeviceType_CPU}) {
    for (const Ort::ConstEpDevice& device : environment.GetEpDevices()) {
      if (device.EpName() == std::string_view(kProvider) && device.Device().Type() == type) return device;
    }
  }
  throw std::runtime_error("the provider offers no device");
}

Ort::Value ones(const Ort::Session& session) {
  auto shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  std::replace(shape.begin(), shape.end(), -1, 1);
  auto value =
      Ort::Value::CreateTensor<float>(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size());
  std::fill_n(value.GetTensorMutableData<float>(), value.GetTensorTypeAndShapeInfo().GetElementCount(), 1.f);
  return value;
}

int main(int count, char** arguments) try {
  if (count != 3) throw std::runtime_error("usage: offload MODEL.onnx DEVICE_EXPERT_BYTES");
  Ort::Env environment;
  environment.RegisterExecutionProviderLibrary(kProvider, SPILLWAY_LIBRARY);

  Ort::SessionOptions options;
  options.AddConfigEntry("session.moe.offload.mode", "auto");
  options.AddConfigEntry("session.moe.offload.device_expert_bytes", arguments[2]);
  options.AddConfigEntry("ep.spillway.session_id", "example");
  options.AppendExecutionProvider_V2(environment, {choose_device(environment)}, Ort::KeyValuePairs());
  Ort::Session session(environment, arguments[1], options);

  const std::string input_name = session.GetInputNames().at(0), output_name = session.GetOutputNames().at(0);
  const char *inputs[] = {input_name.c_str()}, *outputs[] = {output_name.c_str()};
  const Ort::Value input = ones(session);
  const auto results = session.Run(Ort::RunOptions(), inputs, &input, 1, outputs, 1);
  const auto info = results[0].GetTensorTypeAndShapeInfo();
  if (info.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)
    throw std::runtime_error("no float output");
  for (size_t i = 0; i < info.GetElementCount(); ++i)
    std::cout << results[0].GetTensorData<float>()[i] << ' ';

  SpillwayStatistics statistics;
  if (const char* error = spillway_get_statistics("example", &statistics, sizeof statistics))
    throw std::runtime_error(error);
  std::cout << '\n' << statistics.hits << " hits, " << statistics.misses << " misses\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

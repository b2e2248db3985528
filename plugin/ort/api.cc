#include "ort/api.h"

#include <algorithm>
#include <cstdio>

namespace spillway::ort {

Api::Api(const OrtApiBase& base, Text provider_name) : provider_name_(provider_name) {
  const Text text = base.GetVersionString();
  uint32_t major = 0, minor = 0;
  std::sscanf(text, "%u.%u", &major, &minor);
  version_ = major > 1 ? kNewestVersion : std::min(minor, kNewestVersion);
  core_ = version_ < kOldestVersion ? nullptr : static_cast<const Address*>(base.GetApi(version_));
  require(core_ != nullptr, "Spillway needs ONNX Runtime 1.", kOldestVersion, " or later; this is ", text);
  ep_ = static_cast<const Address*>((*this)(fn::GetEpApi));
}

Entries Api::read(const OrtKeyValuePairs* pairs) const {
  const Text *keys = nullptr, *values = nullptr;
  const size_t count = pairs ? get(fn::GetKeyValuePairs, pairs, &keys, &values) : 0;
  Entries entries;
  for (size_t i = 0; i < count; ++i) entries[keys[i]] = values[i];
  return entries;
}

Handle<OrtKeyValuePairs> Api::write(const Entries& entries) const {
  auto pairs = make(fn::CreateKeyValuePairs, fn::ReleaseKeyValuePairs);
  for (const auto& [key, value] : entries)
    (*this)(fn::AddKeyValuePair, pairs.get(), key.c_str(), value.c_str());
  return pairs;
}

Log Api::log_to(const OrtLogger* logger) const {
  return [api = *this, logger](Severity severity, const std::string& message) {
    api.succeeds(fn::Logger_LogMessage, logger, static_cast<int>(severity), message.c_str(), "spillway", 0,
                 "");
  };
}

Text Api::current_message() noexcept {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return "out of host memory";
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an unknown error";
  }
}

void Api::raise(Status status) const {
  const Handle<OrtStatus> owner(status, address(fn::ReleaseStatus));
  throw Error((*this)(fn::GetErrorMessage, status));
}

}  // namespace spillway::ort

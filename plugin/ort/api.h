// Calls into ONNX Runtime, and the one wrapper through which it calls us.
#pragma once

#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "ort_functions.h"

namespace spillway::ort {

// The provider takes the second if its library is registered under that name.
inline constexpr Text kOwnName = "SpillwayExecutionProvider", kCudaName = "CUDAExecutionProvider";

using Entries = std::map<std::string, std::string>;

template <class T>
using Handle = std::unique_ptr<T, void (*)(T*)>;

// One runtime's functions. A process may hold several runtimes, so every object carries its own copy.
class Api {
 public:
  Api(const OrtApiBase& base, Text provider_name);

  Text provider_name() const { return provider_name_; }

  // The minor version whose ABI both sides know.
  uint32_t version() const { return version_; }

  template <Table table, int index, int since, class Signature>
  bool has(Slot<table, index, since, Signature>) const {
    return since <= version_;
  }

  template <Table table, int index, int since, class Signature>
  Signature* address(Slot<table, index, since, Signature> function) const {
    if constexpr (since > kOldestVersion) require(has(function), "this needs ONNX Runtime 1.", since);
    return reinterpret_cast<Signature*>((table == Table::core ? core_ : ep_)[index]);
  }

  // Calls a function. If it returns a status, a failure is thrown.
  template <class Function, class... Arguments>
  auto operator()(Function function, Arguments... arguments) const {
    if constexpr (std::is_same_v<decltype(address(function)(arguments...)), Status>) {
      if (Status status = address(function)(arguments...)) raise(status);
    } else {
      return address(function)(arguments...);
    }
  }

  template <class Function, class... Arguments>
  bool succeeds(Function function, Arguments... arguments) const {
    Status status = address(function)(arguments...);
    if (status) address(fn::ReleaseStatus)(status);
    return !status;
  }

  // Returns what a function writes through its last parameter.
  template <Table table, int index, int since, class Result, class... Parameters, class... Arguments>
  auto get(Slot<table, index, since, Result(Parameters...)> function, Arguments... arguments) const {
    std::remove_pointer_t<std::tuple_element_t<sizeof...(Arguments), std::tuple<Parameters...>>> result{};
    (*this)(function, arguments..., &result);
    return result;
  }

  template <class Create, class Release, class... Arguments>
  auto make(Create create, Release release, Arguments... arguments) const {
    auto* object = get(create, arguments...);
    return Handle<std::remove_pointer_t<decltype(object)>>(object, address(release));
  }

  // For the pairs of functions of which one counts and the other fills an array.
  template <class T, class Count, class Fill, class Owner>
  std::vector<T> list(Count count, Fill fill, Owner owner) const {
    std::vector<T> items(get(count, owner));
    if (!items.empty()) (*this)(fill, owner, items.data(), items.size());
    return items;
  }

  // Runs `body` and turns whatever it throws into a status.
  template <class Body>
  Status guard(const Body& body) const noexcept {
    try {
      body();
      return nullptr;
    } catch (...) {
      return address(fn::CreateStatus)(ErrorCode::fail, current_message());
    }
  }

  Entries read(const OrtKeyValuePairs* pairs) const;
  Handle<OrtKeyValuePairs> write(const Entries& entries) const;
  Log log_to(const OrtLogger* logger) const;

  // Inside a catch block: the message of the exception.
  static Text current_message() noexcept;

 private:
  using Address = void (*)();

  [[noreturn]] void raise(Status status) const;

  Text provider_name_;
  uint32_t version_;
  const Address *core_, *ep_;
};

template <class Member, class Self>
Self* owner_of(Member Self::*);

// Points a callback at a method, which may throw, of the class that derives from the callback's table.
// That class has a member `api`.
template <auto method, class Base, class... Parameters>
void connect(Status (*&callback)(Base*, Parameters...)) {
  callback = [](Base* base, Parameters... arguments) noexcept {
    auto* self = static_cast<decltype(owner_of(method))>(const_cast<std::remove_const_t<Base>*>(base));
    return self->api.guard([&] { (self->*method)(arguments...); });
  };
}

}  // namespace spillway::ort

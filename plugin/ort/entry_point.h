// No exception leaves a function of the C API.
#pragma once

#include <cstdio>

#include "ort/api.h"

namespace spillway::ort {

// Null, or a message that lasts until the thread's next call.
template <class Body>
Text message_on_failure(const Body& body) noexcept {
  thread_local char message[1024];
  try {
    body();
    return nullptr;
  } catch (...) {
    std::snprintf(message, sizeof message, "%s", Api::current_message());
    return message;
  }
}

}  // namespace spillway::ort

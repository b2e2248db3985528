// Declares to the runtime the operators that bring their own schema.
#pragma once

#include "ort/api.h"

namespace spillway::ort {

class Schemas {
 public:
  explicit Schemas(const Api& api);
  ~Schemas();

  // They last as long as this object.
  std::vector<OrtCustomOpDomain*> domains() const;

 private:
  struct CustomOp;

  std::vector<std::unique_ptr<CustomOp>> operators_;
  std::map<std::string, Handle<OrtCustomOpDomain>> domains_;
};

}  // namespace spillway::ort

// Declares to the runtime the operators that bring their own schema.
#pragma once

#include "ort/api.h"

namespace spillway::ort {

class Schemas {
 public:
  // A session that is given any schema of com.microsoft takes that domain, in a model that does not import
  // it, to be of version 1000. It then knows none of the operators that its optimizers insert. So the
  // provider brings only the other domains, and a program asks for these where its model needs them.
  enum class Domains { ours, microsoft };

  Schemas(const Api& api, Domains which);
  ~Schemas();

  // They last as long as this object.
  std::vector<OrtCustomOpDomain*> domains() const;

 private:
  struct CustomOp;

  std::vector<std::unique_ptr<CustomOp>> operators_;
  std::map<std::string, Handle<OrtCustomOpDomain>> domains_;
};

}  // namespace spillway::ort

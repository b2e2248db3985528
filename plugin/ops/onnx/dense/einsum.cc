// Einsum, as a chain of batched products from left to right.
#include <algorithm>
#include <cctype>

#include "ops/onnx/dense/list.h"
#include "ops/onnx/dense/product.h"
#include "ops/onnx/reduce.h"

namespace spillway::ops {
namespace {

// A label is a letter, or for the axes of an ellipsis their place from its end, from -1 down.
using Labels = std::vector<int>;
constexpr char kEllipsis = '.';

bool has(const Labels& labels, int label) { return std::ranges::count(labels, label) > 0; }

// One side's letters, with a single dot for an ellipsis.
std::string parse_term(std::string text) {
  const size_t dots = text.find("...");
  if (dots != std::string::npos) text.erase(dots, 2);
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    require(i == dots || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'), "the equation has a stray '", c,
            "'");
  }
  return text;
}

Labels expand(const std::string& term, int ellipsis_rank) {
  Labels labels;
  for (const char c : term) {
    if (c != kEllipsis) labels.push_back(c);
    for (int place = -ellipsis_rank; c == kEllipsis && place < 0; ++place) labels.push_back(place);
  }
  return labels;
}

// A view with one axis for each of its labels. Axes of one element are left out.
struct Term {
  const void* data;
  Labels labels;
  Axes axes;

  Axes select(const Labels& wanted) const {
    Axes chosen;
    for (const int label : wanted) {
      if (has(labels, label)) chosen.push_back(axes[std::ranges::find(labels, label) - labels.begin()]);
    }
    return chosen;
  }

  template <class Test>
  Labels where(const Test& test) const {
    Labels chosen;
    std::ranges::copy_if(labels, std::back_inserter(chosen), test);
    return chosen;
  }
};

Labels operator+(Labels a, const Labels& b) { return a.insert(a.end(), b.begin(), b.end()), a; }

// The steps of one run.
struct Contraction {
  Context& context;
  Libraries& libraries;
  Tensor output;
  Labels output_labels;  // of more than one element

  // Room for a step's result, which is the output if it is the last and has the right order.
  Term allocate(const Labels& labels, const Shape& shape, bool last) const {
    const Tensor result{nullptr, output.type, shape};
    return {last && labels == output_labels ? output.data : context.scratch(result.bytes()), labels,
            axes_of(shape)};
  }

  // Sums over the labels that are not `needed`.
  Term shrink(const Term& x, const Labels& needed, bool last) const {
    const Labels kept = x.where([&](int label) { return has(needed, label); });
    if (kept.size() == x.labels.size()) return x;
    Tensor dense{const_cast<void*>(x.data), output.type, extents_of(x.axes)};
    if (!std::ranges::equal(x.axes, axes_of(dense.shape), {}, &Stride::stride, &Stride::stride))
      copy_view(context, x.data, dense.type, x.axes, dense.data = context.scratch(dense.bytes()));
    std::vector<int> summed;
    for (int axis = 0; axis < dense.shape.rank(); ++axis) {
      if (!has(kept, x.labels[axis])) summed.push_back(axis);
    }
    const Term result = allocate(kept, extents_of(x.select(kept)), last);
    sum_axes(context, dense, summed, const_cast<void*>(result.data));
    return result;
  }

  Term contract(Term a, Term b, const Labels& needed, bool last) const {
    a = shrink(a, needed + b.labels, false), b = shrink(b, needed + a.labels, false);
    // The operand that has the output's last axis gives the columns, which often saves a transposition.
    if (last && !output_labels.empty() && !has(b.labels, output_labels.back())) std::swap(a, b);
    const Labels batch = a.where([&](int label) { return has(b.labels, label) && has(needed, label); });
    const Labels depth = a.where([&](int label) { return !has(needed, label); });
    const Labels rows = a.where([&](int label) { return !has(b.labels, label); });
    const Labels columns = b.where([&](int label) { return !has(a.labels, label); });
    Shape shape = extents_of(a.select(batch + rows));
    for (const Stride& axis : b.select(columns)) shape.push_back(axis.extent);
    const Term result = allocate(batch + rows + columns, shape, last);
    multiply({{a.data, a.select(batch), a.select(rows), a.select(depth)},
              {b.data, b.select(batch), b.select(depth), b.select(columns)},
              const_cast<void*>(result.data),
              output.type},
             libraries, context);
    return result;
  }

  void run(const std::vector<Term>& terms) const {
    Term result = terms.size() == 1 ? shrink(terms[0], output_labels, true) : terms[0];
    for (size_t next = 1; next < terms.size(); ++next) {
      Labels needed = output_labels;
      for (size_t later = next + 1; later < terms.size(); ++later) needed = needed + terms[later].labels;
      result = contract(result, terms[next], needed, next + 1 == terms.size());
    }
    if (result.data != output.data)
      copy_view(context, result.data, output.type, result.select(output_labels), output.data);
  }
};

class Einsum : public Kernel {
 public:
  Einsum(const Node& node, Libraries& libraries) : libraries_(libraries) {
    check_types(node, [](DType type) { return is_float(type) || type == DType::f64; });
    if (node.inputs.size() > 1) libraries.check_product(node, false);
    std::string equation = node.string_attribute("equation").value_or("");
    std::erase_if(equation, [](unsigned char c) { return std::isspace(c); });
    const size_t arrow = equation.find("->");
    std::istringstream left(equation.substr(0, arrow) + ",");
    std::string all;
    for (std::string term; std::getline(left, term, ',');) all += inputs_.emplace_back(parse_term(term));
    require(inputs_.size() == node.inputs.size(), "the equation has ", inputs_.size(), " terms for ",
            node.inputs.size(), " inputs");

    if (arrow == std::string::npos) {
      output_ = kEllipsis;
      for (char c = 'A'; c <= 'z'; ++c) {
        if (std::ranges::count(all, c) == 1) output_ += c;
      }
    } else {
      output_ = parse_term(equation.substr(arrow + 2));
    }
    for (const char c : output_) {
      require(c == kEllipsis || (std::ranges::count(all, c) > 0 && std::ranges::count(output_, c) == 1),
              "the output's '", c, "' must appear once there, and in an input");
    }
  }

  void run(Context& context) override {
    std::map<int, int64_t> extents;
    std::vector<Term> terms;
    for (size_t i = 0; i < inputs_.size(); ++i)
      terms.push_back(read(inputs_[i], context.input(static_cast<int>(i)), extents));

    Shape shape;
    Labels labels;
    for (const int label : expand(output_, extents.empty() ? 0 : std::max(-extents.begin()->first, 0))) {
      shape.push_back(extents[label]);
      if (shape.back() != 1) labels.push_back(label);
    }
    const Tensor output = context.output(0, shape);
    if (std::ranges::any_of(extents, [](const auto& entry) { return entry.second == 0; }))
      return cuda::clear(output.data, output.bytes(), context.stream());
    Contraction{context, libraries_, output, labels}.run(terms);
  }

 private:
  // A repeated label walks a diagonal. Across inputs, an extent of 1 is broadcast.
  static Term read(const std::string& text, const Tensor& tensor, std::map<int, int64_t>& extents) {
    const Labels labels = expand(text, tensor.shape.rank() + 1 - static_cast<int>(text.size()));
    require(labels.size() == tensor.shape.size(), "an input of ", tensor.shape, " does not fit its term");
    const Axes axes = axes_of(tensor.shape);
    Term term{tensor.data};
    for (size_t i = 0; i < labels.size(); ++i) {
      const size_t first = std::ranges::find(labels, labels[i]) - labels.begin();
      const int64_t extent = axes[i].extent;
      int64_t& known = extents.try_emplace(labels[i], 1).first->second;
      require(extent == axes[first].extent && (extent == known || extent == 1 || known == 1), "axis ", i,
              " of ", tensor.shape, " differs from another of the same label");
      if (extent == 1) continue;
      known = extent;
      if (first == i) {
        term.labels.push_back(labels[i]), term.axes.push_back(axes[i]);
      } else {
        term.axes[std::ranges::find(term.labels, labels[i]) - term.labels.begin()].stride += axes[i].stride;
      }
    }
    return term;
  }

  Libraries& libraries_;
  std::vector<std::string> inputs_;
  std::string output_;
};

}  // namespace

void add_einsum_operators(std::vector<Operator>& list) {
  list.push_back(with_libraries<Einsum>({"", "Einsum", 12}));
}

}  // namespace spillway::ops

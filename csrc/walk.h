// The native walk. It only ever says whether a call passes: its twin, `checking/walk.py`, is the
// reference, explains a failure, and decides whatever this one is unsure of.
#pragma once

#include "plan.h"
#include "sizes.h"
#include "tags.h"
#include "verdict.h"

namespace neuraltypes {

// The check of one call. Python code can run in the middle of it and change anything, so it holds every
// value that it is looking at.
class Walk {
 public:
  Walk(const Plan& plan, const Arguments& arguments)
      : plan_(plan), arguments_(arguments), sizes_(plan, arguments) {}

  bool inputs_pass();

  // Also tags the outputs, if all of them pass. If not, the walk is as the inputs left it.
  bool outputs_pass(PyObject* result);

  const Sizes& sizes() const { return sizes_; }
  const Seen& seen() const { return seen_; }
  uint64_t started() const { return started_; }

 private:
  struct Output {
    py::object tensor;
    const Leaf* leaf;
  };

  template <typename Side>
  bool passes(Side side);

  // Ports: walk.cpp
  bool inputs();
  [[gnu::noinline]] bool more_inputs();
  bool outputs(PyObject* result);
  [[gnu::noinline]] bool outputs_by_name(PyObject* result);
  bool outputs_in_order(PyObject* const* values, size_t count);
  [[gnu::always_inline]] inline bool port(const Port& port, PyObject* value);

  // Arrays: walk_arrays.cpp
  Verdict leaf(const Node& node, PyObject* value, int depth, int level);
  [[gnu::noinline]] Verdict any_leaf(const Node& node, PyObject* value, int depth, int level);
  Verdict tensor(const Leaf& leaf, PyObject* value);
  Verdict direct_shape(const Leaf& leaf, const DirectTensor& direct);
  [[gnu::noinline]] Verdict copied_shape(const Leaf& leaf, PyObject* value);
  Verdict public_shape(const Leaf& leaf, PyObject* value);

  // Containers: walk_containers.cpp. `depth` counts the containers around a value.
  [[gnu::always_inline]] Verdict check(const Node* node, PyObject* value, int depth) {
    if (node == nullptr) return Verdict::passes;
    return node->kind == Node::leaf ? leaf(*node, value, depth, 0) : container(node, value, depth);
  }
  [[gnu::noinline]] Verdict container(const Node* node, PyObject* value, int depth);
  bool enter(Py_ssize_t length, int depth);
  template <typename Check>
  Verdict each(PyObject* collection, int depth, Check check_item);
  Verdict lists(const Node& node, PyObject* value, int depth, int level);
  Verdict repeated(const Node& node, PyObject* value, int depth);
  Verdict mapping(const Node* item, PyObject* value, int depth);
  Verdict positional(const Node& node, PyObject* value, int depth);
  Verdict record(const Node& node, PyObject* value, int depth);
  Verdict choice(const Node& node, PyObject* value, int depth);

  const Plan& plan_;
  const Arguments& arguments_;
  const uint64_t started_ = runtime->clock;
  const Port* port_ = nullptr;
  bool on_outputs_ = false;
  Py_ssize_t budget_ = 0;
  Sizes sizes_;
  Seen seen_;
  SmallVector<Output, 8> passed_;
};

// These are most of the work, and are inlined into each loop over values.

[[gnu::always_inline]] inline Verdict Walk::leaf(const Node& node, PyObject* value, int depth, int level) {
  const bool usual = is_exact_tensor(value) && level == node.array.depth && node.array.takes_exact_tensor;
  return usual ? tensor(node.array, value) : any_leaf(node, value, depth, level);
}

[[gnu::always_inline]] inline Verdict Walk::tensor(const Leaf& leaf, PyObject* value) {
  const DirectTensor direct(value);
  // A lookup, or a dtype that is new, runs Python code, and then nothing may be borrowed from the tensor.
  const bool borrows = direct && !leaf.has_lookups && (!leaf.dtypes || leaf.has_passed_dtype(direct.dtype()));
  if (leaf.has_shape) {
    const Verdict verdict = borrows ? direct_shape(leaf, direct) : copied_shape(leaf, value);
    if (verdict != Verdict::passes) return verdict;
  }
  if (on_outputs_) {
    if (leaf.sets_tag) passed_.push_back({held(value), &leaf});
    return Verdict::passes;
  }
  if (plan_.output_tags) seen_.add(value, borrows ? direct.stamp() : stamp_of(value));
  if (!leaf.tags) return Verdict::passes;
  const Tag tag(value);
  return passes_if(!tag || tag.type() == leaf.type || !runtime->is_on(runtime->semantic_checks) ||
                   accepts(leaf, value, tag));
}

[[gnu::always_inline]] inline Verdict Walk::direct_shape(const Leaf& leaf, const DirectTensor& direct) {
  const int64_t rank = direct.rank();
  if (!leaf.takes_rank(rank)) return Verdict::fails;
  if (!leaf.has_sizes) return Verdict::passes;
  return sizes_.match(leaf, direct.sizes(), static_cast<size_t>(rank), *port_);
}

// Returns the entry of a mapping or the field of a dataclass, or a null object.
py::object named_part(PyObject* value, bool is_mapping, PyObject* name);

// Tells whether `isinstance` would take the value for something that it is not, as it does a proxy.
bool poses(PyObject* value);

}  // namespace neuraltypes

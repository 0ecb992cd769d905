// The native walk. It only ever says whether a call passes: its twin, `checking/walk.py`, is the
// reference, explains a failure, and decides whatever this one is unsure of.
#pragma once

#include <limits>

#include "plan.h"
#include "sizes.h"
#include "tags.h"
#include "verdict.h"

namespace neuraltypes {

// The check of one call. Python code can run in the middle of it and change anything, so it holds every
// value that it is looking at before any such code can run.
class Walk {
 public:
  Walk(const Plan& plan, const Arguments& arguments) : Walk(plan, plan, arguments) {}

  bool inputs_pass();

  // Also tags the outputs, if all of them pass. If not, the walk is as the inputs left it.
  bool outputs_pass(PyObject* result);

  // Checks one more value against the call's sizes. `extra` is the copy of a `value_plan`. An input that
  // passes keeps the names that it binds. An output does not, and is tagged.
  bool value_passes(const Plan& extra, PyObject* value);

  // Says that other code will run before the result, so that no tag counts as made by this call.
  void suspend() { started_ = std::numeric_limits<int64_t>::max(); }

  const Sizes& sizes() const { return sizes_; }
  const Seen& seen() const { return seen_; }
  uint64_t started() const { return started_; }

 private:
  struct Output {
    py::object tensor;
    const Head* head;
    int64_t stamp;
  };

  Walk(const Plan& plan, const Plan& caller, const Arguments& arguments)
      : plan_(plan), arguments_(arguments), sizes_(plan, caller, arguments) {}

  template <typename Side>
  bool passes(Side side);

  // Ports: walk.cpp
  [[gnu::always_inline]] inline bool inputs();
  [[gnu::noinline]] bool more_inputs();
  [[gnu::always_inline]] inline bool lone_tensor_passes(const Port& port, PyObject* result);
  FLATTEN [[gnu::noinline]] bool any_outputs_pass(PyObject* result);
  bool shared_outputs(PyObject* result);
  [[gnu::noinline]] bool unusual_outputs(PyObject* result);
  bool outputs_by_name(PyObject* result);
  bool outputs_in_order(PyObject* const* values, size_t count);
  [[gnu::always_inline]] inline bool port(const Port& port, PyObject* value, bool is_output);
  [[gnu::noinline]] void see(PyObject* value);
  [[gnu::noinline]] bool any_port(const Port& port, PyObject* value);
  bool tag_outputs(Seen& seen, uint64_t started);
  [[gnu::noinline, gnu::cold]] bool outputs_need_checksums() const;
  [[gnu::noinline, gnu::cold]] bool arguments_need_checksums() const;

  // Arrays: walk_arrays.cpp
  // Passes an ordinary tensor that fits `head`. For any other value, holds it and calls `otherwise`.
  template <typename Otherwise>
  [[gnu::always_inline]] inline Verdict by_head(const Head& head, bool serves, PyObject* value,
                                                bool is_output, Otherwise otherwise);
  [[gnu::always_inline]] inline bool fits(const Head& head, const DirectTensor& direct);
  [[gnu::always_inline]] inline Verdict input_tag(const Head& head, PyObject* tensor, int64_t stamp);
  [[gnu::always_inline]] inline Verdict keep_output(const Head& head, PyObject* tensor, int64_t stamp);
  [[gnu::noinline]] Verdict leaf(const Node& node, PyObject* value, int depth, int level);
  Verdict tensor(const Node& node, PyObject* value);
  [[gnu::noinline]] Verdict copied_shape(const Node& node, PyObject* value);
  Verdict public_shape(const Leaf& leaf, PyObject* value);

  // Containers: walk_containers.cpp. `depth` counts the containers around a value.
  [[gnu::always_inline]] inline Verdict check(const Node* node, PyObject* value, int depth);
  [[gnu::noinline]] Verdict any(const Node& node, PyObject* value, int depth);
  bool enter(Py_ssize_t length, int depth);
  bool enter_plain(PyObject* value, int depth);
  template <typename Check>
  Verdict each(PyObject* collection, bool plain, int depth, Check check_item);
  [[gnu::noinline]] Verdict lists(const Node& node, PyObject* value, int depth, int level);
  [[gnu::noinline]] Verdict outer_lists(const Node& node, PyObject* value, int depth, int level);
  [[gnu::noinline]] Verdict repeated(const Node& node, PyObject* value, int depth);
  Verdict mapping(const Node& node, PyObject* value, int depth);
  [[gnu::noinline]] Verdict positional(const Node& node, PyObject* value, int depth);
  [[gnu::noinline]] Verdict record(const Node& node, PyObject* value, int depth);
  [[gnu::noinline]] Verdict choice(const Node& node, PyObject* value, int depth);

  const Plan& plan_;
  const Arguments& arguments_;
  uint64_t started_ = runtime->clock;
  PyObject* port_name_ = nullptr;
  bool on_outputs_ = false;
  bool versionless_ = false;                  // Whether a tensor on this side had no version.
  Py_ssize_t values_ = 0, plain_values_ = 0;  // How many the containers on this side have held.
  SmallVector<Output, 8> passed_;
  Seen seen_;
  Sizes sizes_;
};

// These are most of the work, and are inlined into each loop over values.

template <typename Otherwise>
inline Verdict Walk::by_head(const Head& head, bool serves, PyObject* value, bool is_output,
                             Otherwise otherwise) {
  if (USUALLY(serves) && USUALLY(is_exact_tensor(value))) {
    if (const DirectTensor direct(value); USUALLY(fits(head, direct)))
      return is_output ? keep_output(head, value, direct.stamp()) : input_tag(head, value, direct.stamp());
  }
  const py::object alive = held(value);
  return otherwise();
}

inline bool Walk::fits(const Head& head, const DirectTensor& direct) {
  return USUALLY(direct && head.knows_dtype(direct.dtype()) && direct.rank() == head.rank) &&
         sizes_.match(head, direct.sizes(), port_name_);
}

inline Verdict Walk::input_tag(const Head& head, PyObject* tensor, int64_t stamp) {
  if (plan_.output_tags) {
    seen_.add(tensor, stamp);
    if (RARELY(stamp == kUnknownStamp)) versionless_ = true;
  }
  if (!head.tags) return Verdict::passes;
  const Tag tag(tensor);
  return !tag || USUALLY(tag.type() == head.type) ? Verdict::passes : accepts(head, tensor, tag);
}

inline Verdict Walk::keep_output(const Head& head, PyObject* tensor, int64_t stamp) {
  if (head.tags) {
    passed_.push_back({held(tensor), &head, stamp});
    if (RARELY(stamp == kUnknownStamp)) versionless_ = true;
  }
  return Verdict::passes;
}

inline Verdict Walk::check(const Node* node, PyObject* value, int depth) {
  if (node == nullptr) return Verdict::passes;
  return by_head(node->head, node->head.bare, value, on_outputs_, [&] { return any(*node, value, depth); });
}

}  // namespace neuraltypes

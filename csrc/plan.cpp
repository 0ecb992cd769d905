#include "plan.h"

#include <limits>
#include <string>
#include <unordered_map>

namespace neuraltypes {
namespace {

const std::unordered_map<std::string, Node::Kind> kNodeKinds = {{"Leaf", Node::leaf},
                                                                {"Repeated", Node::repeated},
                                                                {"Positional", Node::positional},
                                                                {"Record", Node::record},
                                                                {"Choice", Node::choice},
                                                                {"Instance", Node::instance},
                                                                {"Unresolved", Node::unresolved},
                                                                {"Undeclared", Node::undeclared}};

const std::unordered_map<std::string, Formula::Kind> kOperators = {
    {"+", Formula::add},    {"-", Formula::subtract},      {"*", Formula::multiply},
    {"/", Formula::divide}, {"//", Formula::floor_divide}, {"%", Formula::modulo},
    {"**", Formula::power}, {"min", Formula::min},         {"max", Formula::max}};

std::string class_name(py::handle object) { return Py_TYPE(object.ptr())->tp_name; }

bool flag(py::handle object, const char* name) { return py::bool_(object.attr(name)); }

// Copies a Python plan into `plan`.
class Copier {
 public:
  explicit Copier(Plan& plan) : plan_(plan), source_(plan.source) {}

  void copy() {
    // The inputs get their places first, since a `{...}` in any of them may point at any other.
    const py::tuple inputs = source_.attr("inputs");
    plan_.inputs.resize(inputs.size());
    for (size_t index = 0; index < inputs.size(); ++index) input_places_[inputs[index].attr("name")] = index;
    for (size_t index = 0; index < inputs.size(); ++index) plan_.inputs[index] = port(inputs[index]);
    plan_.more_positional = optional_port("more_positional");
    plan_.more_keywords = optional_port("more_keywords");
    plan_.by_name = keep(py::dict(source_.attr("by_name")));

    plan_.checks_outputs = !source_.attr("outputs").is_none();
    if (!plan_.checks_outputs) return;
    for (py::handle output : source_.attr("outputs")) plan_.outputs.push_back(port(output));
    plan_.unpack = flag(source_, "unpack");
    plan_.lone_container = flag(source_, "lone_container");
    plan_.output_tags = source_.attr("output_tags").cast<size_t>();
    plan_.required_outputs = source_.attr("required_outputs").cast<size_t>();
  }

 private:
  PyObject* keep(const py::object& object) {
    plan_.kept.append(object);
    return object.ptr();
  }

  PyObject* name_of(py::handle named) {
    PyObject* name = py::str(named.attr("name")).release().ptr();
    PyUnicode_InternInPlace(&name);
    return keep(owned(name));
  }

  Port port(py::handle from) {
    return {name_of(from), node(from.attr("node")), from.attr("position").cast<Py_ssize_t>(),
            flag(from, "required"), keep(from.attr("default"))};
  }

  std::optional<Port> optional_port(const char* name) {
    const py::object from = source_.attr(name);
    return from.is_none() ? std::nullopt : std::optional(port(from));
  }

  const Node* node(py::handle from) {
    if (from.is_none()) return nullptr;
    if (class_name(from) == "Recursion") return node(from.attr("target"));
    if (const auto found = copies_.find(from.ptr()); found != copies_.end()) return found->second;
    Node& copy = plan_.nodes.emplace_back();
    copies_[from.ptr()] = &copy;
    copy.kind = kNodeKinds.at(class_name(from));
    copy.classes =
        Classes(keep(py::getattr(from, copy.kind == Node::instance ? "classes" : "cls", py::none())));
    copy.keyed = py::hasattr(from, "keyed") && flag(from, "keyed");
    copy.overlaps = copy.kind == Node::choice && flag(from, "overlaps");
    if (copy.kind == Node::leaf) fill(copy.array, from);
    if (copy.kind == Node::repeated) copy.parts.push_back({nullptr, node(from.attr("item")), true});
    for (py::handle arm : py::getattr(from, "arms", py::tuple()))
      copy.parts.push_back({nullptr, node(arm), true});
    for (py::handle field : py::getattr(from, "fields", py::tuple())) {
      copy.parts.push_back({name_of(field), node(field.attr("node")), flag(field, "required")});
    }
    return &copy;
  }

  void fill(Leaf& leaf, py::handle from) {
    const py::object type = from.attr("type"), variadic = from.attr("variadic");
    leaf.type = keep(type);
    leaf.dtypes = type.attr("dtypes").is_none() ? nullptr : keep(type.attr("dtypes"));
    leaf.depth = from.attr("depth").cast<int>();
    leaf.any_depth = flag(from, "any_depth");
    leaf.takes_exact_tensor = from.attr("cls").is_none() || as_type(from.attr("cls")) == torch.tensor;
    leaf.tags = flag(from, "tags");
    leaf.sets_tag = leaf.tags;
    leaf.strict = flag(type, "strict");
    leaf.optional = flag(type, "optional");
    leaf.has_shape = !type.attr("dims").is_none();
    leaf.min_rank = static_cast<int64_t>(py::len(from.attr("axes")));
    leaf.max_rank = from.attr("rank").is_none() ? std::numeric_limits<int64_t>::max() : leaf.min_rank;
    for (py::handle pair : from.attr("sized")) leaf.sized.push_back(dim(pair.cast<py::tuple>()));
    if (!variadic.is_none()) {
      const auto [run, before, after] = variadic.cast<std::tuple<py::object, size_t, size_t>>();
      if (flag(run, "name")) leaf.run = Run{slot(run.attr("name")), before, after, flag(run, "broadcast")};
    }
    leaf.only_names = !leaf.run && std::all_of(leaf.sized.begin(), leaf.sized.end(), [](const Dim& each) {
      return each.slot && !each.broadcast && each.axis >= 0;
    });
    leaf.has_sizes = leaf.run || !leaf.sized.empty();
    leaf.has_lookups = flag(from, "lookups");
  }

  Dim dim(const py::tuple& with_axis) {
    const py::object from = with_axis[0];
    Dim copy;
    copy.axis = with_axis[1].cast<int64_t>();
    copy.broadcast = flag(from, "broadcast");
    if (flag(from, "name")) {
      copy.slot = slot(from.attr("name"));
    } else {
      copy.formula = formula(from.attr("formula"));
    }
    return copy;
  }

  Formula formula(const py::object& from) {
    Formula copy;
    if (py::isinstance<py::int_>(from)) {
      int overflow = 0;  // A number that large makes the walk unsure, as infinity does.
      const auto number = static_cast<double>(PyLong_AsLongLongAndOverflow(from.ptr(), &overflow));
      copy.value = overflow ? std::numeric_limits<double>::infinity() : number;
    } else if (py::isinstance<py::str>(from)) {
      copy.kind = Formula::name;
      copy.slot = slot(from);
    } else if (class_name(from) == "Lookup") {
      copy.kind = Formula::lookup;
      copy.function = keep(from.attr("function"));
      for (py::handle name : from.attr("arguments")) {
        copy.arguments.push_back(&plan_.inputs[input_places_[name].cast<size_t>()]);
      }
    } else {
      copy.kind = kOperators.at(from.attr("symbol").cast<std::string>());
      copy.operands = {formula(from.attr("left")), formula(from.attr("right"))};
    }
    return copy;
  }

  size_t slot(const py::object& name) {
    if (!slots_.contains(name)) {
      slots_[name] = plan_.size_names.size();
      plan_.size_names.push_back(keep(name));
    }
    return slots_[name].cast<size_t>();
  }

  Plan& plan_;
  py::handle source_;
  py::dict input_places_, slots_;
  std::unordered_map<PyObject*, const Node*> copies_;
};

}  // namespace

Plan::Plan(py::object python_plan) : source(std::move(python_plan)) { Copier(*this).copy(); }

int Plan::traverse(visitproc visit, void* arg) const {
  Py_VISIT(source.ptr());
  Py_VISIT(kept.ptr());
  for (const Node& node : nodes) {
    Py_VISIT(node.array.last_tag.ptr());
    for (const py::object& type : node.array.passed_types.objects()) Py_VISIT(type.ptr());
    for (const py::object& dtype : node.array.passed_dtypes.objects()) Py_VISIT(dtype.ptr());
  }
  return 0;
}

}  // namespace neuraltypes

#include "watchers.h"

#include <unordered_set>

namespace neuraltypes {
namespace {

// A script writes to its globals all the time, so only these entries count. A collision costs only a test.
// Never destroyed: static destructors run after the interpreter has gone.
auto& entries = *new std::unordered_set<uint64_t>();

uint64_t entry(PyObject* dict, PyObject* name) {
  const auto hash = static_cast<uint64_t>(name ? PyUnicode_Type.tp_hash(name) : 0);
  return reinterpret_cast<uintptr_t>(dict) ^ hash;
}

int end_epoch() {
  ++epoch;
  if (!entries.empty()) entries.clear();
  return 0;
}

int on_dict(PyDict_WatchEvent event, PyObject* dict, PyObject* key, PyObject*) {
  if (event == PyDict_EVENT_DEALLOCATED) return 0;
  const bool is_name = key && PyUnicode_CheckExact(key);
  return !is_name || entries.count(entry(dict, key)) || entries.count(entry(dict, nullptr)) ? end_epoch() : 0;
}

int on_class(PyTypeObject*) { return end_epoch(); }

int on_function(PyFunction_WatchEvent event, PyFunctionObject*, PyObject*) {
  const bool matters = event == PyFunction_EVENT_MODIFY_CODE || event == PyFunction_EVENT_MODIFY_DEFAULTS ||
                       event == PyFunction_EVENT_MODIFY_KWDEFAULTS;
  return matters ? end_epoch() : 0;
}

// A process has only a few watchers of each kind, and others may have taken them all.
int available(int watcher) {
  if (watcher < 0) PyErr_Clear();
  return watcher;
}

}  // namespace

bool watch(py::handle subject, py::handle name) {
  static const int dicts = available(PyDict_AddWatcher(on_dict));
  static const int classes = available(PyType_AddWatcher(on_class));
  static const int functions = available(PyFunction_AddWatcher(on_function));
  if (dicts < 0 || classes < 0 || functions < 0) return false;
  if (PyType_Check(subject.ptr())) {
    checked(PyType_Watch(classes, subject.ptr()));
    return assigned_class_version(as_type(subject)) != 0;  // CPython reports the loss of a version.
  }
  if (subject.is_none()) return true;
  checked(PyDict_Watch(dicts, subject.ptr()));
  entries.insert(entry(subject.ptr(), PyUnicode_Check(name.ptr()) ? name.ptr() : nullptr));
  return true;
}

}  // namespace neuraltypes

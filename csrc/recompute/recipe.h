// Lets backward compute a tensor again, where autograd would keep it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <memory>
#include <mutex>

namespace postops {

class Recipe;
using RecipePointer = std::shared_ptr<Recipe>;

// Where a tensor's elements lie in its storage.
struct Extent {
  explicit Extent(const at::Tensor& tensor)
      : sizes(tensor.sizes()), strides(tensor.strides()), offset(tensor.storage_offset()) {}

  bool is_that_of(const at::Tensor& tensor) const {
    return tensor.sizes() == sizes && tensor.strides() == strides &&
           tensor.storage_offset() == offset;
  }

  at::DimVector sizes, strides;
  int64_t offset;
};

// What gives a tensor back in backward: the tensor itself, or the recipe for its storage.
class C10_EXPORT Ingredient {
 public:
  // Autograd checks no versions behind a hook, so this does.
  static Ingredient held(const at::Tensor& tensor);
  // A reader is an autograd node. The recipe keeps its value until all readers have had it.
  static Ingredient recomputed(RecipePointer recipe, const at::Tensor& view, bool is_reader);
  // For a node that reads only the tensor's shape and layout.
  static Ingredient without_values(const at::Tensor& tensor);

  at::Tensor get() const;
  bool is_recomputed() const { return recipe_ != nullptr; }

  // Shows each tensor that it holds, and each recipe on the way to those.
  void visit(c10::function_ref<void(const at::Tensor&)> held,
             c10::function_ref<void(const Recipe&)> recomputed) const;

 private:
  struct Blank {
    at::TensorOptions options;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    size_t bytes;
  };

  at::Tensor tensor_;
  int64_t version_ = 0;
  RecipePointer recipe_;
  std::optional<Extent> extent_;
  std::optional<Blank> blank_;
  bool is_reader_ = false;
};

using Ingredients = c10::SmallVector<Ingredient, 3>;

class C10_EXPORT Recipe {
 public:
  // It gets the ingredients' tensors, and runs without gradients and without autocast.
  using Compute = std::function<at::Tensor(at::TensorList)>;

  Recipe(const at::Tensor& result, Compute compute, Ingredients ingredients);

  // For a reader whose backward wants the tensor only for its shape, and gets it without values.
  // The tensor is an alias that no other reader has.
  static RecipePointer blank(const at::Tensor& alias);

  // Whether the tensor is the result or a view of it, and nothing has written it since.
  bool makes(const at::Tensor& tensor) const;
  bool is_blank_for(const at::Tensor& tensor) const { return alias_ && tensor.is_same(*alias_); }
  // Before a write that the result's version would not show.
  void forget_result() { version_ = -1; }

  // What tells the result's storage from every other, and its size.
  std::pair<const void*, size_t> result_storage() const;

 private:
  friend class Ingredient;

  at::Tensor value(bool for_reader);
  at::Tensor compute() const;

  // Weak, so that the result's memory is freed, but its address is not used again.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  size_t bytes_;
  at::ScalarType dtype_;
  int64_t version_;
  Extent extent_;
  Compute compute_;
  Ingredients ingredients_;
  std::optional<at::Tensor> alias_;  // of a blank, which no node stores

  std::mutex mutex_;  // Readers may run on several of autograd's threads.
  int readers_ = 0, waiting_ = 0;
  at::Tensor value_;
};

// Null where none of them makes the tensor.
C10_EXPORT RecipePointer find_recipe(c10::ArrayRef<RecipePointer> recipes,
                                     const at::Tensor& tensor);

}  // namespace postops

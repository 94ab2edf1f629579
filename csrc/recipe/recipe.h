// Lets backward compute a tensor again, where autograd would keep it.
#pragma once

#include <ATen/core/Tensor.h>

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
class Ingredient {
 public:
  // Autograd checks no versions behind a hook, so this does.
  static Ingredient held(const at::Tensor& tensor);
  // A reader is an autograd node. The recipe keeps its value until all readers have had it.
  static Ingredient recomputed(RecipePointer recipe, const at::Tensor& view, bool is_reader);

  at::Tensor get() const;
  int depth() const;

 private:
  at::Tensor tensor_;
  int64_t version_ = 0;
  RecipePointer recipe_;
  std::optional<Extent> extent_;
  bool is_reader_ = false;
};

using Ingredients = c10::SmallVector<Ingredient, 3>;

class Recipe {
 public:
  // It gets the ingredients' tensors, and runs without gradients and without autocast.
  using Compute = std::function<at::Tensor(at::TensorList)>;

  Recipe(const at::Tensor& result, Compute compute, Ingredients ingredients);

  // Whether the tensor is the result or a view of it, and nothing has written it since.
  bool makes(const at::Tensor& tensor) const;
  // Before a write that the result's version would not show.
  void forget_result() { storage_.reset(); }

  // 1, and one more for each level of recipes among the ingredients.
  int depth() const { return depth_; }

 private:
  friend class Ingredient;

  at::Tensor value(bool for_reader);
  at::Tensor compute() const;

  // Weak, so that the result's memory is freed, but its address is not used again.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  at::ScalarType dtype_;
  int64_t version_;
  Extent extent_;
  Compute compute_;
  Ingredients ingredients_;
  int depth_ = 1;

  std::mutex mutex_;  // Readers may run on several of autograd's threads.
  int readers_ = 0, waiting_ = 0;
  at::Tensor value_;
};

// Null where none of them makes the tensor.
RecipePointer find_recipe(c10::ArrayRef<RecipePointer> recipes, const at::Tensor& tensor);

// `tensor.to(dtype)`, with a recipe made from the tensor's own, which may be null.
std::pair<at::Tensor, RecipePointer> cast_with_recipe(const at::Tensor& tensor,
                                                      at::ScalarType dtype,
                                                      const RecipePointer& recipe);

}  // namespace postops

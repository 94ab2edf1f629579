"""`torch_postops.arm`: describe a list of post-ops, validate it, and run it after a product."""

import torch

import torch_postops as tp
from torch_postops import arm
from torch_postops.arm import ActivationFunction, ActivationLayerInfo, ConvertPolicy

# An argument can be anything until the list runs. Here it is a name.
plan: arm.PostOpList[str] = arm.PostOpList()
plan.push_back_op(arm.PostOpAct, ActivationLayerInfo(ActivationFunction.LINEAR, 0.5, 0.0))
plan.push_back_op(arm.PostOpEltwiseAdd, "skip", 0, ConvertPolicy.SATURATE)
plan.push_back_op(arm.PostOpAct, ActivationLayerInfo(ActivationFunction.RELU))
print([kind.name for kind in arm.get_post_op_sequence(plan)])

x, weight = torch.tensor([[1.0, 2.0]]), torch.tensor([[2.0, 2.0], [-4.0, 0.0]])
tensors = {"skip": torch.tensor([1.0, 1.0])}
post_ops = arm.transform_post_op_list_arguments(plan, lambda name: tensors[name])

# Arm's validate(): meta tensors go through every check, and nothing is computed.
on_meta = arm.transform_post_op_list_arguments(post_ops, lambda tensor: tensor.to("meta"))
print("valid:", tp.linear(x.to("meta"), weight.to("meta"), post_ops=on_meta).shape)
print("result:", tp.linear(x, weight, post_ops=post_ops).tolist())

pixels = torch.tensor([100, 200], dtype=torch.uint8)
for policy in ConvertPolicy:
    doubled = tp.fused_postops(pixels, [arm.PostOpEltwiseAdd(pixels, 0, policy)])
    print(f"{policy.name}:", doubled.tolist())

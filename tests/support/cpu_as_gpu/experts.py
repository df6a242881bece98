"""What the CPU build lacks for experts on several ranks. A worker imports this when it makes its communicator."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts


class Communicator(CpuCommunicator):
    def all_gatherv(self, input_, dim=0, sizes=None):
        if isinstance(input_, list):
            return [self.all_gatherv(each) for each in input_]
        parts = [None] * self.world_size
        torch.distributed.all_gather_object(parts, input_.clone(), group=self.cpu_group)
        return torch.cat(parts)

    def reduce_scatterv(self, input_, dim=0, sizes=None):
        torch.distributed.all_reduce(total := input_.clone(), group=self.cpu_group)
        return total.split(sizes)[self.rank_in_group]


def _apply_own_experts(self, *, topk_ids, topk_weights, expert_map, _apply=CPUUnquantizedExperts.apply, **others):
    """The CPU's kernel takes every expert to be here."""
    if expert_map is not None:
        local_ids = expert_map[topk_ids.long()].to(topk_ids.dtype)
        topk_ids, topk_weights = local_ids.clamp(min=0), topk_weights * (local_ids >= 0)
    _apply(self, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=None, **others)


CPUUnquantizedExperts.apply = _apply_own_experts

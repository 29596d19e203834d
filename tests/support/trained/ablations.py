"""Copies of trained drafters with the mistakes that an engine is most likely to make."""

import copy

from .dflash import DFlash
from .hybrid import MtpHead
from .layers import WIDTH


def zeroed_hidden(head: MtpHead) -> MtpHead:
    head = copy.deepcopy(head)
    head.nextn.hnorm.weight.data.zero_()
    return head


def swapped_halves(head: MtpHead) -> MtpHead:
    head = copy.deepcopy(head)
    head.nextn.eh_proj.weight.data = head.nextn.eh_proj.weight.data.roll(WIDTH, 1)
    return head


def zeroed_features(drafter: DFlash) -> DFlash:
    drafter = copy.deepcopy(drafter)
    drafter.fc.weight.data.zero_()
    return drafter

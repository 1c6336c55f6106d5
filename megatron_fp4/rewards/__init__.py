"""Reward functions: the forms that they may take, the built-in ones, and checks on their grades."""

from megatron_fp4.rewards.grade import UNGRADED, Grade
from megatron_fp4.rewards.grader import Grader
from megatron_fp4.rewards.monitor import RewardMonitor
from megatron_fp4.rewards.response import EpisodeLog, Response, SequenceLog

__all__ = ["UNGRADED", "EpisodeLog", "Grade", "Grader", "Response", "RewardMonitor", "SequenceLog"]

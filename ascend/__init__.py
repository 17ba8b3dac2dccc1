"""Huawei Ascend NPUs, through CANN."""

"""`Npu`, `Context` and `Buffer`: objects that own librknnrt's handles."""

"""Rockchip NPUs, through librknnrt."""

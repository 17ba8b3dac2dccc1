name: Hardware report
description: You ran npumat on a real NPU or GPU. A report that all is well helps as much as a failure.
title: "Hardware report: "
body:
  - type: markdown
    attributes:
      value: >
        Run the commands on the machine itself, not under `npumat emulate`. A real device has
        `"emulated": false`. The output holds library paths, so look it over before you send it.
  - type: input
    id: hardware
    attributes:
      label: Board or card
      description: Its maker and model, its memory, and the system image or distribution.
    validations:
      required: true
  - type: textarea
    id: selftest
    attributes:
      label: npumat selftest --json
      description: Whether the numbers are right. Paste the output, or attach it as a file.
    validations:
      required: true
  - type: textarea
    id: probe
    attributes:
      label: npumat probe --json
      description: What was found, and why the rest was not.
    validations:
      required: true
  - type: textarea
    id: bench
    attributes:
      label: npumat bench --json
      description: How fast it is, on an idle machine. On Rockchip this lets us fit the cost model.
  - type: textarea
    id: notes
    attributes:
      label: Anything else
      description: Warnings, lines from `dmesg`, or a program that went wrong.

name: memplan check
description: Fail when an entry of a training profile would run out of GPU memory. Needs no GPU.
branding:
  icon: cpu
  color: green

inputs:
  files:
    description: Profiles to check, one a line. The default is those in memplan.toml.
    default: ""
  gpu:
    description: Cards, separated by commas, such as v100-16gb,t4.
    default: ""
  gpu-mem:
    description: Sizes, separated by commas, such as 16GB,32GB.
    default: ""
  baseline:
    description: The JSON report of an earlier check, to show each entry's change against.
    default: ""
  max-growth:
    description: Fail if an entry needs this many percent more than in the baseline.
    default: ""
  args:
    description: Other flags for memplan check, separated by spaces, such as --allow-unknown.
    default: ""
  install:
    description: Set to false to use a memplan that is already installed, beside the packages that your factories need.
    default: "true"
  python-version:
    description: The Python in which memplan is installed.
    default: "3.12"

outputs:
  json:
    description: The path of the JSON report.
    value: ${{ steps.check.outputs.json }}
  markdown:
    description: The path of the Markdown report, for a pull-request comment.
    value: ${{ steps.check.outputs.markdown }}
  junit:
    description: The path of the JUnit XML report.
    value: ${{ steps.check.outputs.junit }}

runs:
  using: composite
  steps:
    - id: python
      if: inputs.install == 'true'
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false
    - if: inputs.install == 'true'
      uses: actions/cache@v4
      with:
        path: ${{ runner.temp }}/memplan-pip-cache
        key: memplan-${{ runner.os }}-${{ runner.arch }}-${{ steps.python.outputs.python-version }}-${{ github.action_path }}
    - id: check
      shell: bash
      # Inputs go through the environment, so that no text in them is ever taken for shell code.
      env:
        INSTALL_WITH: ${{ steps.python.outputs.python-path }}
        FILES: ${{ inputs.files }}
        GPU: ${{ inputs.gpu }}
        GPU_MEM: ${{ inputs.gpu-mem }}
        BASELINE: ${{ inputs.baseline }}
        MAX_GROWTH: ${{ inputs.max-growth }}
        ARGS: ${{ inputs.args }}
      run: bash "$GITHUB_ACTION_PATH/scripts/github-action"

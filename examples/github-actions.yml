name: model
on: [push]
jobs:
  fold:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - run: pip install ./tools/bnfold # the path of bnfold's source or wheel
      - run: bnfold fold model.onnx -o out/model.onnx --require-all --junit out/check.xml --html out/check.html
      - uses: actions/upload-artifact@v6
        if: always() # upload the reports even if the check fails
        with:
          name: folded-model
          path: out/

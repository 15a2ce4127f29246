<?xml version="1.0" encoding="utf-8"?>
<testsuites name="vkpass" tests="5" failures="2" errors="2">
  <testsuite name="vkpass" tests="5" failures="2" errors="2" skipped="1">
    <properties>
      <property name="vkpass-junit-version" value="1" />
    </properties>
    <testcase classname="vkpass.verify" name="crash">
      <failure type="crashed" message="fuse: [pass-raised] KeyError: 'val'">verify crash: crashed (seed=0)
  crashed   fuse
    [pass-raised] KeyError: 'val'
      Traceback …</failure>
    </testcase>
    <testcase classname="vkpass.verify" name="undecided">
      <error type="unknown" message="fuse: [not-checked] the kernel uses inline assembly">verify undecided: unknown (seed=0)
  unknown   fuse
    [not-checked] the kernel uses inline assembly</error>
    </testcase>
    <testcase classname="vkpass.verify" name="idle">
      <error type="unchanged" message="fuse never fired">verify idle: unchanged (seed=0)
  unchanged fuse
  not verified: fuse never fired (allow_unchanged accepts that)</error>
    </testcase>
    <testcase classname="vkpass.verify" name="unmet">
      <failure type="proved" message="expected aten.clone absent; found 2">verify unmet: proved (seed=0)
  proved    fuse
  unmet expectation: aten.clone absent; found 2</failure>
    </testcase>
    <testcase classname="vkpass.verify" name="gpu-only">
      <skipped type="unknown" message="needs a CUDA device">verify gpu-only: unknown (seed=0)
  skipped: needs a CUDA device</skipped>
    </testcase>
  </testsuite>
</testsuites>

title: Protections of a face's upload
kind: face
baseline: arcface
rows:
  - arcface
  - dctdp
  - dctdp-ff
  - hfcf-dlbp-concat
  - partialface
  - minusface
  - blur
  - pixelate
  - block-shuffle
  - sealed
columns: [accuracy, original/rank1, linked, reconstructed, upload bytes, client ms]
headline: accuracy
plotted: [accuracy]
against: [linked, reconstructed]
sets:
  demo: [synthetic]
  desk: [lfw]
  adapted: [lfw]
  paper: [lfw]
marks:
  adapted:
    partialface: &short >-
      The short schedule treats this row unfairly. It is too short for the server or an attacker to
      learn this method's random channels, so both its accuracy and its leakage are understated.
    minusface: *short
    block-shuffle: The short schedule understates this row's accuracy, since a server could undo it.
audit:
  demo: {steps: 100, fmr: 0.01}
  desk: {steps: 300, fmr: 0.01}
  adapted: {steps: 300, fmr: 0.001}
  paper: {steps: 5000, fmr: 0.001}

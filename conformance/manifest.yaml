# The suite's own cases; docs/conformance.md explains the keys.
# `build` is the keywords of the format's writer in writers/. `expected` is stated, never computed.
# In `build`, "-x +y +z" gives the direction of each axis, fastest first, in the format's own world.
data_dir: data/cases
scored_warnings:
  - null-orientation
  - not-roughly-aligned
  - qform-sform-axcode-mismatch
  - qform-sform-matrix-mismatch
requirements:
  R1: {level: MUST, text: Only an axis of type `space` has an orientation.}
  R2: {level: MUST, text: An orientation is an object with `type` and `value`.}
  R3: {level: MUST, text: The type is `anatomical`.}
  R4: {level: MUST, text: The value is one of the 24 terms.}
  R5: {level: MUST, text: No pair of opposites serves two axes.}
  R6: {level: SHOULD, text: 'The key is left out, not null.'}
  R7: {level: DEF, text: A term reads from the lowest coordinate to the highest.}
  R8: {level: SHOULD, text: Each axis is within 15° of its term.}
  R9: {level: COVER, text: Every term is accepted.}
  R10: {level: DERIVE, text: 'Terms follow from the headers of other formats, or stay unknown.'}
  C: {level: CONTRACT, text: 'Any store, even a malformed one, gets a report.'}
cases:
  - id: human
    title: Terms for a human
    format: ome-zarr
    input: ome-zarr/human.ome.zarr
    requirements: [R4, R7, R9]
    build: {terms: {z: inferior-to-superior, y: posterior-to-anterior, x: left-to-right}}
    expected:
      rfc4_valid: true
      axes: {z: inferior-to-superior, y: posterior-to-anterior, x: left-to-right}
      violations: []

  - id: human-flipped
    title: The opposite terms
    format: ome-zarr
    input: ome-zarr/human-flipped.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: superior-to-inferior, y: anterior-to-posterior, x: right-to-left}}
    expected:
      rfc4_valid: true
      axes: {z: superior-to-inferior, y: anterior-to-posterior, x: right-to-left}
      violations: []

  - id: head
    title: Terms for a head
    format: ome-zarr
    input: ome-zarr/head.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: rostral-to-caudal, y: dorsal-to-ventral}}
    expected: {rfc4_valid: true, axes: {z: rostral-to-caudal, y: dorsal-to-ventral}, violations: []}

  - id: head-flipped
    title: The opposite terms
    format: ome-zarr
    input: ome-zarr/head-flipped.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: caudal-to-rostral, y: ventral-to-dorsal}}
    expected: {rfc4_valid: true, axes: {z: caudal-to-rostral, y: ventral-to-dorsal}, violations: []}

  - id: hand
    title: Terms for a hand
    format: ome-zarr
    input: ome-zarr/hand.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: proximal-to-distal, y: dorsal-to-palmar, x: superficial-to-deep}}
    expected:
      rfc4_valid: true
      axes: {z: proximal-to-distal, y: dorsal-to-palmar, x: superficial-to-deep}
      violations: []

  - id: hand-flipped
    title: The opposite terms
    format: ome-zarr
    input: ome-zarr/hand-flipped.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: distal-to-proximal, y: palmar-to-dorsal, x: deep-to-superficial}}
    expected:
      rfc4_valid: true
      axes: {z: distal-to-proximal, y: palmar-to-dorsal, x: deep-to-superficial}
      violations: []

  - id: foot
    title: Terms for a foot
    format: ome-zarr
    input: ome-zarr/foot.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: cranial-to-caudal, y: dorsal-to-plantar}}
    expected: {rfc4_valid: true, axes: {z: cranial-to-caudal, y: dorsal-to-plantar}, violations: []}

  - id: foot-flipped
    title: The opposite terms
    format: ome-zarr
    input: ome-zarr/foot-flipped.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: caudal-to-cranial, y: plantar-to-dorsal}}
    expected: {rfc4_valid: true, axes: {z: caudal-to-cranial, y: plantar-to-dorsal}, violations: []}

  - id: tissue
    title: Terms within an organ
    format: ome-zarr
    input: ome-zarr/tissue.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: apex-to-base, x: apical-to-basal}}
    expected: {rfc4_valid: true, axes: {z: apex-to-base, x: apical-to-basal}, violations: []}

  - id: tissue-flipped
    title: The opposite terms
    format: ome-zarr
    input: ome-zarr/tissue-flipped.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: base-to-apex, x: basal-to-apical}}
    expected: {rfc4_valid: true, axes: {z: base-to-apex, x: basal-to-apical}, violations: []}

  - id: unannotated
    title: The field is optional, and has no default
    format: ome-zarr
    input: ome-zarr/unannotated.ome.zarr
    requirements: [R2, R6]
    expected: {rfc4_valid: true, axes: {}, violations: []}

  - id: plane
    title: Two axes only
    format: ome-zarr
    input: ome-zarr/plane.ome.zarr
    requirements: [R9]
    build: {terms: {y: superficial-to-deep, x: left-to-right}, dims: yx}
    expected: {rfc4_valid: true, axes: {y: superficial-to-deep, x: left-to-right}, violations: []}

  - id: five-axes
    title: Time and channel axes without terms
    format: ome-zarr
    input: ome-zarr/five-axes.ome.zarr
    requirements: [R1]
    build:
      terms: {z: inferior-to-superior, y: anterior-to-posterior, x: right-to-left}
      dims: tczyx
    expected:
      rfc4_valid: true
      axes: {z: inferior-to-superior, y: anterior-to-posterior, x: right-to-left}
      violations: []

  - id: shared-word
    title: Pairs that share a word are still different pairs
    format: ome-zarr
    input: ome-zarr/shared-word.ome.zarr
    requirements: [R5]
    build: {terms: {z: dorsal-to-ventral, y: dorsal-to-palmar, x: dorsal-to-plantar}}
    expected:
      rfc4_valid: true
      axes: {z: dorsal-to-ventral, y: dorsal-to-palmar, x: dorsal-to-plantar}
      violations: []

  - id: version-0.4
    title: Zarr 2, with the metadata in .zattrs
    format: ome-zarr
    input: ome-zarr/version-0.4.ome.zarr
    requirements: [C]
    build:
      terms: {z: superior-to-inferior, y: posterior-to-anterior, x: left-to-right}
      version: '0.4'
    expected:
      rfc4_valid: true
      axes: {z: superior-to-inferior, y: posterior-to-anterior, x: left-to-right}
      violations: []

  - id: version-0.6
    title: Axes under coordinateSystems
    format: ome-zarr
    input: ome-zarr/version-0.6.ome.zarr
    requirements: [C]
    build:
      terms: {z: superior-to-inferior, y: posterior-to-anterior, x: right-to-left}
      version: '0.6'
    expected:
      rfc4_valid: true
      axes: {z: superior-to-inferior, y: posterior-to-anterior, x: right-to-left}
      violations: []

  - id: zipped
    title: A store in one zip file
    format: ome-zarr
    input: ome-zarr/zipped.ozx
    requirements: [C]
    build: {terms: {z: inferior-to-superior, y: anterior-to-posterior, x: left-to-right}}
    expected:
      rfc4_valid: true
      axes: {z: inferior-to-superior, y: anterior-to-posterior, x: left-to-right}
      violations: []

  - id: on-time
    title: A term on the time axis
    format: ome-zarr
    input: ome-zarr/on-time.ome.zarr
    requirements: [R1]
    build: {dims: tzyx, orientations: {t: {type: anatomical, value: left-to-right}}}
    expected: {rfc4_valid: false, axes: {t: left-to-right}, violations: [orientation-on-non-space]}

  - id: on-channel
    title: A term on the channel axis
    format: ome-zarr
    input: ome-zarr/on-channel.ome.zarr
    requirements: [R1]
    build: {dims: czyx, orientations: {c: {type: anatomical, value: apex-to-base}}}
    expected: {rfc4_valid: false, axes: {c: apex-to-base}, violations: [orientation-on-non-space]}

  - id: bare-string
    title: A term in place of the object
    format: ome-zarr
    input: ome-zarr/bare-string.ome.zarr
    requirements: [R2]
    build: {orientations: {x: left-to-right}}
    expected: {rfc4_valid: false, violations: [orientation-not-object]}

  - id: no-type
    title: A value alone
    format: ome-zarr
    input: ome-zarr/no-type.ome.zarr
    requirements: [R2]
    build: {orientations: {x: {value: left-to-right}}}
    expected: {rfc4_valid: false, violations: [missing-type]}

  - id: no-value
    title: A type alone
    format: ome-zarr
    input: ome-zarr/no-value.ome.zarr
    requirements: [R2]
    build: {orientations: {x: {type: anatomical}}}
    expected: {rfc4_valid: false, violations: [missing-value]}

  - id: null-value
    title: A null value counts as absent
    format: ome-zarr
    input: ome-zarr/null-value.ome.zarr
    requirements: [R2]
    build: {orientations: {x: {type: anatomical, value: null}}}
    expected: {rfc4_valid: false, violations: [missing-value]}

  - id: empty-object
    title: Both keys are missing
    format: ome-zarr
    input: ome-zarr/empty-object.ome.zarr
    requirements: [R2]
    build: {orientations: {x: {}}}
    expected: {rfc4_valid: false, violations: [missing-type, missing-value]}

  - id: other-type
    title: A type that RFC-4 does not define
    format: ome-zarr
    input: ome-zarr/other-type.ome.zarr
    requirements: [R3]
    build: {orientations: {x: {type: compass, value: left-to-right}}}
    expected: {rfc4_valid: false, axes: {x: left-to-right}, violations: [bad-type]}

  - id: capital-type
    title: The type is spelled exactly
    format: ome-zarr
    input: ome-zarr/capital-type.ome.zarr
    requirements: [R3]
    build: {orientations: {x: {type: Anatomical, value: left-to-right}}}
    expected: {rfc4_valid: false, violations: [bad-type]}

  - id: letter-code
    title: A three-letter code is no term
    format: ome-zarr
    input: ome-zarr/letter-code.ome.zarr
    requirements: [R4]
    build: {orientations: {z: {type: anatomical, value: RAS}}}
    expected: {rfc4_valid: false, violations: [bad-value]}

  - id: capital-value
    title: A term is spelled exactly
    format: ome-zarr
    input: ome-zarr/capital-value.ome.zarr
    requirements: [R4]
    build: {orientations: {x: {type: anatomical, value: Left-to-Right}}}
    expected: {rfc4_valid: false, violations: [bad-value]}

  - id: mixed-pair
    title: Two known words that make no pair
    format: ome-zarr
    input: ome-zarr/mixed-pair.ome.zarr
    requirements: [R4]
    build: {orientations: {y: {type: anatomical, value: anterior-to-ventral}}}
    expected: {rfc4_valid: false, violations: [bad-value]}

  - id: list-value
    title: A value that is no string
    format: ome-zarr
    input: ome-zarr/list-value.ome.zarr
    requirements: [R4]
    build: {orientations: {x: {type: anatomical, value: [left-to-right]}}}
    expected: {rfc4_valid: false, violations: [bad-value]}

  - id: two-faults
    title: Both faults of one axis are reported
    format: ome-zarr
    input: ome-zarr/two-faults.ome.zarr
    requirements: [R3, R4]
    build: {orientations: {x: {type: compass, value: north}}}
    expected: {rfc4_valid: false, violations: [bad-type, bad-value]}

  - id: fault-in-0.4
    title: A bad value in .zattrs
    format: ome-zarr
    input: ome-zarr/fault-in-0.4.ome.zarr
    requirements: [R4]
    build: {version: '0.4', orientations: {x: {type: anatomical, value: sideways}}}
    expected: {rfc4_valid: false, violations: [bad-value]}

  - id: fault-in-0.6
    title: A bad value under coordinateSystems
    format: ome-zarr
    input: ome-zarr/fault-in-0.6.ome.zarr
    requirements: [R4]
    build: {version: '0.6', orientations: {x: {type: anatomical, value: sideways}}}
    expected: {rfc4_valid: false, violations: [bad-value]}

  - id: fault-in-second
    title: Every entry of multiscales is checked
    format: ome-zarr
    input: ome-zarr/fault-in-second.ome.zarr
    requirements: [R4]
    build: {in_second_image: true, orientations: {x: {type: anatomical, value: sideways}}}
    expected: {rfc4_valid: false, violations: [bad-value]}

  - id: same-term
    title: One term on two axes
    format: ome-zarr
    input: ome-zarr/same-term.ome.zarr
    requirements: [R5]
    build: {terms: {y: left-to-right}, orientations: {x: {type: anatomical, value: left-to-right}}}
    expected:
      rfc4_valid: false
      axes: {y: left-to-right, x: left-to-right}
      violations: [duplicate-anatomical-axis]

  - id: opposite-terms
    title: Opposite terms on axes that are not neighbours
    format: ome-zarr
    input: ome-zarr/opposite-terms.ome.zarr
    requirements: [R5]
    build: {terms: {z: apex-to-base}, orientations: {x: {type: anatomical, value: base-to-apex}}}
    expected:
      rfc4_valid: false
      axes: {z: apex-to-base, x: base-to-apex}
      violations: [duplicate-anatomical-axis]

  - id: null-on-space
    title: Null means absent
    format: ome-zarr
    input: ome-zarr/null-on-space.ome.zarr
    requirements: [R6]
    build: {terms: {x: left-to-right}, orientations: {z: null}}
    expected:
      rfc4_valid: true
      axes: {x: left-to-right}
      violations: []
      warnings: [null-orientation]

  - id: null-on-time
    title: So null on a time axis breaks no rule
    format: ome-zarr
    input: ome-zarr/null-on-time.ome.zarr
    requirements: [R1, R6]
    build: {dims: tzyx, orientations: {t: null}}
    expected: {rfc4_valid: true, axes: {}, violations: [], warnings: [null-orientation]}

  - id: no-metadata
    title: A Zarr group that is no image
    format: ome-zarr
    input: ome-zarr/no-metadata.ome.zarr
    requirements: [C]
    build: {without: multiscales}
    expected: {rfc4_valid: false, violations: [no-metadata]}

  - id: no-multiscales
    title: An empty list of images
    format: ome-zarr
    input: ome-zarr/no-multiscales.ome.zarr
    requirements: [C]
    build: {multiscales: []}
    expected: {rfc4_valid: false, violations: [no-multiscales]}

  - id: no-axes
    title: An image without axes
    format: ome-zarr
    input: ome-zarr/no-axes.ome.zarr
    requirements: [C]
    build: {without: axes}
    expected: {rfc4_valid: false, violations: [no-axes]}

  - id: entry-not-object
    title: A number in place of an image
    format: ome-zarr
    input: ome-zarr/entry-not-object.ome.zarr
    requirements: [C]
    build: {multiscales: [7]}
    expected: {rfc4_valid: false, any_violation: true}

  - id: cut-json
    title: Metadata that stops halfway
    format: ome-zarr
    input: ome-zarr/cut-json.ome.zarr
    requirements: [C]
    build: {cut_short: true}
    expected: {rfc4_valid: false, any_violation: true}

  - id: nifti-ras
    title: Both matrices agree
    format: nifti
    input: nifti/nifti-ras.nii.gz
    requirements: [R7, R10]
    build: {sform: +x +y +z, qform: +x +y +z}
    expected:
      rfc4_valid: null
      axes: {i: left-to-right, j: posterior-to-anterior, k: inferior-to-superior}
      violations: []

  - id: nifti-las
    title: Its mirror image, by the sform alone
    format: nifti
    input: nifti/nifti-las.nii.gz
    requirements: [R7, R10]
    build: {sform: -x +y +z}
    expected:
      rfc4_valid: null
      axes: {i: right-to-left, j: posterior-to-anterior, k: inferior-to-superior}
      violations: []

  - id: nifti-qform
    title: A left-handed sagittal qform alone, with time
    format: nifti
    input: nifti/nifti-qform.nii.gz
    requirements: [R10]
    build: {qform: -y -z -x, volumes: 2}
    expected:
      rfc4_valid: null
      axes: {i: anterior-to-posterior, j: superior-to-inferior, k: right-to-left}
      violations: []

  - id: nifti-2
    title: NIfTI-2, coronal
    format: nifti
    input: nifti/nifti-2.nii
    requirements: [R10]
    build: {sform: -x -z +y, version: 2}
    expected:
      rfc4_valid: null
      axes: {i: right-to-left, j: superior-to-inferior, k: posterior-to-anterior}
      violations: []

  - id: nifti-conflict
    title: The sform wins over a qform that mirrors it
    format: nifti
    input: nifti/nifti-conflict.nii.gz
    requirements: [R10]
    build: {sform: -x +y +z, qform: +x +y +z}
    expected:
      rfc4_valid: null
      axes: {i: right-to-left, j: posterior-to-anterior, k: inferior-to-superior}
      violations: []
      warnings: [qform-sform-axcode-mismatch, qform-sform-matrix-mismatch]

  - id: nifti-14-degrees
    title: Within the limit of 15 degrees
    format: nifti
    input: nifti/nifti-14-degrees.nii.gz
    requirements: [R8]
    build: {sform: +x +y +z, turn: [0, 0, 14]}
    expected:
      rfc4_valid: null
      axes: {i: left-to-right, j: posterior-to-anterior, k: inferior-to-superior}
      violations: []

  - id: nifti-16-degrees
    title: Past the limit
    format: nifti
    input: nifti/nifti-16-degrees.nii.gz
    requirements: [R8]
    build: {sform: +x +y +z, turn: [0, 0, 16]}
    expected:
      rfc4_valid: null
      axes: {i: left-to-right, j: posterior-to-anterior, k: inferior-to-superior}
      violations: []
      warnings: [not-roughly-aligned]

  - id: nifti-60-degrees
    title: Nearer to other axes than it started from
    format: nifti
    input: nifti/nifti-60-degrees.nii.gz
    requirements: [R8, R10]
    build: {sform: +x +y +z, turn: [0, 0, 60]}
    expected:
      rfc4_valid: null
      axes: {i: posterior-to-anterior, j: right-to-left, k: inferior-to-superior}
      violations: []
      warnings: [not-roughly-aligned]

  - id: analyze
    title: By convention; the header has no orientation
    format: analyze
    input: analyze/analyze.hdr
    requirements: [R10]
    expected:
      rfc4_valid: null
      axes: {i: right-to-left, j: posterior-to-anterior, k: inferior-to-superior}
      violations: []

  - id: dicom-axial
    title: The cosines are in LPS
    format: dicom
    input: dicom/dicom-axial.dcm
    requirements: [R10]
    build: {axes: +x +y}
    expected:
      rfc4_valid: null
      axes: {x: right-to-left, y: anterior-to-posterior, z: inferior-to-superior}
      violations: []

  - id: dicom-prone
    title: PatientPosition changes nothing
    format: dicom
    input: dicom/dicom-prone.dcm
    requirements: [R10]
    build: {axes: +x +y, position: FFP}
    expected:
      rfc4_valid: null
      axes: {x: right-to-left, y: anterior-to-posterior, z: inferior-to-superior}
      violations: []

  - id: dicom-sagittal
    title: z is the cross product
    format: dicom
    input: dicom/dicom-sagittal.dcm
    requirements: [R10]
    build: {axes: +y -z}
    expected:
      rfc4_valid: null
      axes: {x: anterior-to-posterior, y: superior-to-inferior, z: left-to-right}
      violations: []

  - id: dicom-series
    title: A folder of coronal slices
    format: dicom
    input: dicom/dicom-series
    requirements: [R10]
    build: {axes: +x -z, series: true}
    expected:
      rfc4_valid: null
      axes: {x: right-to-left, y: superior-to-inferior, z: anterior-to-posterior}
      violations: []

  - id: dicom-oblique
    title: Tilted by 25 degrees
    format: dicom
    input: dicom/dicom-oblique.dcm
    requirements: [R8]
    build: {axes: +x +y, turn: [25, 0, 0]}
    expected:
      rfc4_valid: null
      axes: {x: right-to-left, y: anterior-to-posterior, z: inferior-to-superior}
      violations: []
      warnings: [not-roughly-aligned]

  - id: dicom-unplaced
    title: No ImageOrientationPatient
    format: dicom
    input: dicom/dicom-unplaced.dcm
    requirements: [R10]
    expected: {rfc4_valid: null, axes: {}, violations: [], warnings: [no-iop]}

  - id: nrrd-lps
    title: Vectors are read in the declared space
    format: nrrd
    input: nrrd/nrrd-lps.nrrd
    requirements: [R10]
    build: {space: left-posterior-superior}
    expected:
      rfc4_valid: null
      axes: {'0': right-to-left, '1': anterior-to-posterior, '2': inferior-to-superior}
      violations: []

  - id: nrrd-ras
    title: The same vectors in another space
    format: nrrd
    input: nrrd/nrrd-ras.nrrd
    requirements: [R10]
    build: {space: right-anterior-superior}
    expected:
      rfc4_valid: null
      axes: {'0': left-to-right, '1': posterior-to-anterior, '2': inferior-to-superior}
      violations: []

  - id: nrrd-vector
    title: A leading vector axis keeps its number
    format: nrrd
    input: nrrd/nrrd-vector.nrrd
    requirements: [R10]
    build: {space: left-anterior-superior, axes: -z +x +y, vector: true}
    expected:
      rfc4_valid: null
      axes: {'1': superior-to-inferior, '2': right-to-left, '3': posterior-to-anterior}
      violations: []

  - id: nrrd-oblique
    title: Turned by 20 degrees
    format: nrrd
    input: nrrd/nrrd-oblique.nrrd
    requirements: [R8]
    build: {space: left-posterior-superior, turn: [0, 20, 0]}
    expected:
      rfc4_valid: null
      axes: {'0': right-to-left, '1': anterior-to-posterior, '2': inferior-to-superior}
      violations: []
      warnings: [not-roughly-aligned]

  - id: nrrd-no-space
    title: No space at all
    format: nrrd
    input: nrrd/nrrd-no-space.nrrd
    requirements: [R10]
    expected: {rfc4_valid: null, axes: {}, violations: [], warnings: [no-space]}

  - id: nrrd-scanner
    title: A space that is not anatomical
    format: nrrd
    input: nrrd/nrrd-scanner.nrrd
    requirements: [R10]
    build: {space: scanner-xyz}
    expected: {rfc4_valid: null, axes: {}, violations: [], warnings: [unknown-space]}

  - id: minc-2
    title: i is the slowest dimension
    format: minc
    input: minc/minc-2.mnc
    requirements: [R10]
    build: {steps: {zspace: 3, yspace: 2, xspace: 1}}
    expected:
      rfc4_valid: null
      axes: {i: inferior-to-superior, j: posterior-to-anterior, k: left-to-right}
      violations: []

  - id: minc-1
    title: Sagittal, with negative steps
    format: minc
    input: minc/minc-1.mnc
    requirements: [R7, R10]
    build: {steps: {xspace: -3, zspace: 2, yspace: -1}, version: 1}
    expected:
      rfc4_valid: null
      axes: {i: right-to-left, j: inferior-to-superior, k: anterior-to-posterior}
      violations: []

  - id: minc-oblique
    title: Direction cosines turned by 20 degrees
    format: minc
    input: minc/minc-oblique.mnc
    requirements: [R8]
    build: {steps: {zspace: 3, yspace: 2, xspace: 1}, turn: [20, 0, 0]}
    expected:
      rfc4_valid: null
      axes: {i: inferior-to-superior, j: posterior-to-anterior, k: left-to-right}
      violations: []
      warnings: [not-roughly-aligned]

  - id: bruker
    title: A biped's axial slices, with the header read as LPS
    format: bruker
    input: bruker/bruker
    requirements: [R10]
    build:
      version: 6.0.1
      subject_type: Biped
      position: Head_Supine
      cosines: [1, 0, 0, 0, 1, 0, 0, 0, 1]
      step: [0, 0, 3]
    expected:
      rfc4_valid: null
      axes: {axis0: right-to-left, axis1: anterior-to-posterior, axis2: inferior-to-superior}
      violations: []

  - id: fdf
    title: Cosines in the magnet's frame are no anatomy
    format: fdf
    input: fdf/fdf.fdf
    requirements: [R10]
    build: {cosines: [1, 0, 0, 0, 1, 0, 0, 0, 1]}
    expected: {rfc4_valid: null, axes: {}, violations: []}

  - id: svs
    title: A slide has no anatomy
    format: svs
    input: svs/svs.svs
    requirements: [R10]
    expected: {rfc4_valid: null, axes: {}, violations: []}

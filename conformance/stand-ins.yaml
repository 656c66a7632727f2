# A stand-in for each of the 38 rows of the table in fideus-labs/ome-zarr-rfc4-validation.
# It has the row's path, format and orientation, and nothing else of the real image.
# Axes have their canonical names: i, j, k for MINC's zspace, yspace, xspace, and axis0 to axis2 for
# Bruker's read, phase, slice. `table` holds the row's terms where no header can give them.
data_dir: data/stand-ins
scored_warnings:
  - null-orientation
  - not-roughly-aligned
  - qform-sform-axcode-mismatch
  - qform-sform-matrix-mismatch
cases:
  - id: TC-21
    format: ome-zarr
    input: ome-zarr/mouse_allen_quadruped.ome.zarr
    requirements: [R9]
    build: {terms: {z: rostral-to-caudal, y: dorsal-to-ventral, x: right-to-left}}
    expected:
      rfc4_valid: true
      axes: {z: rostral-to-caudal, y: dorsal-to-ventral, x: right-to-left}
      violations: []

  - id: TC-39
    format: ome-zarr
    input: ome-zarr/mouse_allen_quadruped_flip.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: caudal-to-rostral, y: ventral-to-dorsal, x: left-to-right}}
    expected:
      rfc4_valid: true
      axes: {z: caudal-to-rostral, y: ventral-to-dorsal, x: left-to-right}
      violations: []

  - id: TC-22
    format: ome-zarr
    input: ome-zarr/foot_cmb_limb.ome.zarr
    requirements: [R9]
    build: {terms: {z: distal-to-proximal, y: dorsal-to-plantar}}
    expected:
      rfc4_valid: true
      axes: {z: distal-to-proximal, y: dorsal-to-plantar}
      violations: []

  - id: TC-40
    format: ome-zarr
    input: ome-zarr/foot_cmb_limb_flip.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: proximal-to-distal, y: plantar-to-dorsal}}
    expected:
      rfc4_valid: true
      axes: {z: proximal-to-distal, y: plantar-to-dorsal}
      violations: []

  - id: TC-24
    format: ome-zarr
    input: ome-zarr/skin_janelia_superficial_deep.ome.zarr
    requirements: [R9]
    build: {terms: {z: superficial-to-deep}}
    expected: {rfc4_valid: true, axes: {z: superficial-to-deep}, violations: []}

  - id: TC-41
    format: ome-zarr
    input: ome-zarr/skin_janelia_flip.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: deep-to-superficial}}
    expected: {rfc4_valid: true, axes: {z: deep-to-superficial}, violations: []}

  - id: TC-25
    format: ome-zarr
    input: ome-zarr/heart_sunnybrook_apex_base.ome.zarr
    requirements: [R9]
    build: {terms: {z: apex-to-base}}
    expected: {rfc4_valid: true, axes: {z: apex-to-base}, violations: []}

  - id: TC-42
    format: ome-zarr
    input: ome-zarr/heart_sunnybrook_flip.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: base-to-apex}}
    expected: {rfc4_valid: true, axes: {z: base-to-apex}, violations: []}

  - id: TC-44
    format: ome-zarr
    input: ome-zarr/airway_epithelium.ome.zarr
    requirements: [R9]
    build: {terms: {z: apical-to-basal}}
    expected: {rfc4_valid: true, axes: {z: apical-to-basal}, violations: []}

  - id: TC-45
    format: ome-zarr
    input: ome-zarr/airway_epithelium_flip.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: basal-to-apical}}
    expected: {rfc4_valid: true, axes: {z: basal-to-apical}, violations: []}

  - id: TC-46
    format: ome-zarr
    input: ome-zarr/mouse_rosenhain_wholebody.ome.zarr
    requirements: [R9]
    build: {terms: {z: caudal-to-cranial, y: dorsal-to-ventral}}
    expected: {rfc4_valid: true, axes: {z: caudal-to-cranial, y: dorsal-to-ventral}, violations: []}

  - id: TC-47
    format: ome-zarr
    input: ome-zarr/mouse_rosenhain_flip.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: cranial-to-caudal, y: dorsal-to-ventral}}
    expected: {rfc4_valid: true, axes: {z: cranial-to-caudal, y: dorsal-to-ventral}, violations: []}

  - id: TC-49
    format: ome-zarr
    input: ome-zarr/brain_icbm_ras.ome.zarr
    requirements: [R9]
    build: {terms: {z: inferior-to-superior, y: posterior-to-anterior, x: left-to-right}}
    expected:
      rfc4_valid: true
      axes: {z: inferior-to-superior, y: posterior-to-anterior, x: left-to-right}
      violations: []

  - id: TC-50
    format: ome-zarr
    input: ome-zarr/brain_icbm_ras_flip.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: superior-to-inferior, y: anterior-to-posterior, x: right-to-left}}
    expected:
      rfc4_valid: true
      axes: {z: superior-to-inferior, y: anterior-to-posterior, x: right-to-left}
      violations: []

  - id: VC-1
    format: ome-zarr
    input: ome-zarr/vocab-quad-limb.ome.zarr
    requirements: [R9]
    build: {terms: {z: cranial-to-caudal, y: dorsal-to-palmar, x: proximal-to-distal}}
    expected:
      rfc4_valid: true
      axes: {z: cranial-to-caudal, y: dorsal-to-palmar, x: proximal-to-distal}
      violations: []

  - id: VC-2
    format: ome-zarr
    input: ome-zarr/vocab-quad-limb-flip.ome.zarr
    requirements: [R7, R9]
    build: {terms: {z: caudal-to-cranial, y: palmar-to-dorsal, x: distal-to-proximal}}
    expected:
      rfc4_valid: true
      axes: {z: caudal-to-cranial, y: palmar-to-dorsal, x: distal-to-proximal}
      violations: []

  - id: TC-C
    format: ome-zarr
    input: ome-zarr/TC-C_invalid_vocabulary.ome.zarr
    requirements: [R4]
    build: {orientations: {x: {type: anatomical, value: LPS}}}
    expected: {rfc4_valid: false, violations: [bad-value]}

  - id: TC-D
    format: ome-zarr
    input: ome-zarr/TC-D_orientation_on_time_axis.ome.zarr
    requirements: [R1]
    build: {dims: tzyx, orientations: {t: {type: anatomical, value: left-to-right}}}
    expected: {rfc4_valid: false, violations: [orientation-on-non-space]}

  - id: TC-05
    format: dicom
    input: dicom/TC-05_HFDR.dcm
    requirements: [R10]
    build: {axes: -y +x, position: HFDR}
    expected:
      rfc4_valid: null
      axes: {x: posterior-to-anterior, y: right-to-left, z: inferior-to-superior}
      violations: []

  - id: TC-06
    format: dicom
    input: dicom/TC-06_HFDL.dcm
    requirements: [R10]
    build: {axes: +y -x, position: HFDL}
    expected:
      rfc4_valid: null
      axes: {x: anterior-to-posterior, y: left-to-right, z: inferior-to-superior}
      violations: []

  - id: TC-37
    format: dicom
    input: dicom/real_ct_small.dcm
    requirements: [R10]
    build: {axes: +x +y, position: FFS}
    expected:
      rfc4_valid: null
      axes: {x: right-to-left, y: anterior-to-posterior, z: inferior-to-superior}
      violations: []

  - id: TC-48
    format: dicom
    input: dicom/real_ct_oblique.dcm
    requirements: [R8, R10]
    build: {axes: +x +y, turn: [-22, 0, 0]}
    expected:
      rfc4_valid: null
      axes: {x: right-to-left, y: anterior-to-posterior, z: inferior-to-superior}
      violations: []
      warnings: [not-roughly-aligned]

  - id: TC-08
    format: nifti
    input: nifti/avg152T1_LR_nifti.nii.gz
    requirements: [R10]
    build: {sform: -x +y +z}
    expected:
      rfc4_valid: null
      axes: {i: right-to-left, j: posterior-to-anterior, k: inferior-to-superior}
      violations: []

  - id: TC-09
    format: nifti
    input: nifti/avg152T1_RL_nifti.nii.gz
    requirements: [R10]
    build: {sform: +x +y +z}
    expected:
      rfc4_valid: null
      axes: {i: left-to-right, j: posterior-to-anterior, k: inferior-to-superior}
      violations: []

  - id: TC-10
    format: nifti
    input: nifti/TC-10_canon_DTI_oblique_20d.nii.gz
    requirements: [R8, R10]
    build: {sform: -x +y +z, qform: -x +y +z, turn: [20, 20, 20], volumes: 2}
    expected:
      rfc4_valid: null
      axes: {i: right-to-left, j: posterior-to-anterior, k: inferior-to-superior}
      violations: []
      warnings: [not-roughly-aligned]

  - id: TC-23
    format: nifti
    input: nifti/TC-23_canon_DTI_axial.nii.gz
    requirements: [R10]
    build: {sform: -x +y +z, qform: -x +y +z, volumes: 2}
    expected:
      rfc4_valid: null
      axes: {i: right-to-left, j: posterior-to-anterior, k: inferior-to-superior}
      violations: []

  - id: TC-11
    format: nifti
    input: nifti/TC-11_qform_sform_mismatch.nii.gz
    requirements: [R10]
    build: {sform: -x +y +z, qform: +x +y +z}
    expected:
      rfc4_valid: null
      axes: {i: right-to-left, j: posterior-to-anterior, k: inferior-to-superior}
      violations: []
      warnings: [qform-sform-axcode-mismatch, qform-sform-matrix-mismatch]
    note: >-
      The table does not say how the two matrices differ. Here they mirror each other.

  - id: TC-13
    format: nrrd
    input: nrrd/MRHead.nrrd
    requirements: [R10]
    build: {space: left-posterior-superior, axes: +y -z -x}
    expected:
      rfc4_valid: null
      axes: {'0': anterior-to-posterior, '1': superior-to-inferior, '2': left-to-right}
      violations: []

  - id: TC-26
    format: minc
    input: minc/mni_icbm152_t1.mnc
    requirements: [R10]
    build: {steps: {zspace: 1, yspace: 1, xspace: 1}}
    expected:
      rfc4_valid: null
      axes: {i: inferior-to-superior, j: posterior-to-anterior, k: left-to-right}
      violations: []

  - id: TC-27
    format: minc
    input: minc/icbm152_t1_2mm_zflip.mnc
    requirements: [R10]
    build: {steps: {zspace: -2, yspace: 2, xspace: 2}}
    expected:
      rfc4_valid: null
      axes: {i: superior-to-inferior, j: posterior-to-anterior, k: left-to-right}
      violations: []

  - id: TC-28
    format: minc
    input: minc/icbm152_t1_2mm_xyflip.mnc
    requirements: [R10]
    build: {steps: {zspace: 2, yspace: -2, xspace: -2}}
    expected:
      rfc4_valid: null
      axes: {i: inferior-to-superior, j: anterior-to-posterior, k: right-to-left}
      violations: []

  - id: TC-30
    format: analyze
    input: analyze/avg152T1.hdr
    requirements: [R10]
    expected:
      rfc4_valid: null
      axes: {i: right-to-left, j: posterior-to-anterior, k: inferior-to-superior}
      violations: []

  - id: TC-31
    format: bruker
    input: bruker/PV6.0_FLASH
    requirements: [R10]
    build:
      version: '6.0'
      subject_type: Quadruped
      position: Head_Prone
      cosines: [-1, 0, 0, 0, -1, 0, 0, 0, 1]
      step: [0, 0, -3]
    expected:
      rfc4_valid: null
      axes: {axis0: left-to-right, axis1: dorsal-to-ventral, axis2: rostral-to-caudal}
      violations: []
    note: >-
      The table's terms are left-handed and upstream gives no rule for them. Here the slices run
      against the normal, which gives those terms; the real header may differ.

  - id: TC-34
    format: bruker
    input: bruker/rat_PV5.1/9
    requirements: [R10]
    build:
      version: '5.1'
      position: Head_Prone
      cosines: [-1, 0, 0, 0, -1, 0, 0, 0, 1]
      step: [0, 0, -3]
    expected:
      rfc4_valid: null
      axes: {axis0: left-to-right}
      violations: []
      unscored_axes: [axis1, axis2]
    table: {axis0: left-to-right, axis1: dorsal-to-ventral, axis2: rostral-to-caudal}
    note: >-
      Not derivable in full. The visu_pars of ParaVision 5.1 names no subject type, so nothing in
      it calls for a quadruped's terms.

  - id: TC-36
    format: bruker
    input: bruker/human_PV5.1
    requirements: [R10]
    build:
      version: '5.1'
      position: Head_Supine
      cosines: [1, 0, 0, 0, 0, -1, 0, 1, 0]
      step: [0, -3, 0]
    expected:
      rfc4_valid: null
      axes: {axis0: right-to-left, axis1: superior-to-inferior, axis2: posterior-to-anterior}
      violations: []
    note: >-
      As for TC-31, the slices run against the normal.

  - id: TC-32
    format: fdf
    input: fdf/test.fdf
    requirements: [R10]
    build: {cosines: [0, 1, 0, -1, 0, 0, 0, 0, 1]}
    expected: {rfc4_valid: null, axes: {}, violations: []}

  - id: TC-33
    format: fdf
    input: fdf/synthetic_HFS_supine.fdf
    requirements: [R10]
    build: {cosines: [1, 0, 0, 0, 1, 0, 0, 0, 1], position: [head first, supine]}
    expected: {rfc4_valid: null, axes: {}, violations: [], unscored_axes: [x, y, z]}
    table: {x: left-to-right, y: posterior-to-anterior, z: inferior-to-superior}
    note: >-
      Not derivable by any rule that upstream states: it does not say how the magnet's axes lie in
      a subject who is head first and supine.

  - id: TC-38
    format: svs
    input: wsi/CMU-1-Small-Region.svs
    requirements: [R10]
    expected: {rfc4_valid: null, axes: {}, violations: []}
    table: {z: superficial-to-deep}
    note: >-
      Not derivable. A slide is one plane with no anatomy in its header; the table's term was
      assigned.

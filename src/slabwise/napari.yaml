name: slabwise
display_name: slabwise
contributions:
  commands:
    - id: slabwise.get_reader
      title: Open lazily
      python_name: slabwise.viewer.plugin:get_reader
    - id: slabwise.write_labels
      title: Save labels
      python_name: slabwise.viewer.plugin:write_labels
    - id: slabwise.window
      title: Window and threshold
      python_name: slabwise.viewer.widget:WindowWidget
  readers:
    - command: slabwise.get_reader
      accepts_directories: true
      filename_patterns:
        ["*.ali", "*.bcf", "*.bed", "*.bif", "*.bmp", "*.btf", "*.ccp4", "*.csv", "*.czi",
         "*.dcm", "*.dicom", "*.h5", "*.hdf", "*.hdf5", "*.hdr", "*.hdr.gz", "*.he5", "*.ima",
         "*.img", "*.img.gz", "*.ims", "*.jpeg", "*.jpg", "*.lif", "*.lsm", "*.map", "*.map.gz",
         "*.mgh", "*.mgh.gz", "*.mgz", "*.mha", "*.mhd", "*.mrc", "*.mrc.gz", "*.mrcs", "*.n5",
         "*.nd2", "*.ndpi", "*.nhdr", "*.nii", "*.nii.gz", "*.npy", "*.npz", "*.nrrd", "*.ozx",
         "*.png", "*.qptiff", "*.rec", "*.scn", "*.st", "*.stk", "*.svs", "*.tf8", "*.tif",
         "*.tiff", "*.tsv", "*.vcf", "*.vcf.bgz", "*.vcf.gz", "*.xlsx", "*.xml", "*.zarr",
         "*.zip"]
  writers:
    - command: slabwise.write_labels
      display_name: labels
      layer_types: [labels]
      filename_extensions: [.zarr, .ome.zarr, .h5, .ome.tif, .nii, .nii.gz]
  widgets:
    - command: slabwise.window
      display_name: Window and threshold

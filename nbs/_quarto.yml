project:
  type: website
  resources: [site/*.js, site/*.svg]

metadata-files: [../_quarto.yml, nbdev.yml, sidebar.yml]

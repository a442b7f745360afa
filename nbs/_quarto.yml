project:
  type: website
  resources: [site/*.js, site/*.svg, guides/flowers/CREDITS.txt]

metadata-files: [../_quarto.yml, nbdev.yml, sidebar.yml]

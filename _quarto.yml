# The site's settings. scripts/build_docs.py adds the sidebar's contents and the API page.
format:
  html:
    theme: [default, site/theme.scss]
    html-math-method: mathml # needs no script or font from another host
    highlight-style: a11y
    toc: true
    toc-depth: 2
    code-summary: "Show the code"
    code-overflow: scroll
    grid:
      sidebar-width: 235px
      body-width: 950px
      margin-width: 160px
    include-in-header:
      text: |
        <link rel="icon" href="/site/icon.svg">
        <script defer src="/site/explorer.js"></script>
        <script defer src="/site/page.js"></script>

website:
  search: true
  page-navigation: true
  sidebar:
    style: docked
    search: true
    collapse-level: 1
